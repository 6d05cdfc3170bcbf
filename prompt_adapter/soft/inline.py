"""Rows that come with a request, as `soft_prompt` or `prompt_embeds`: decoded and checked."""

import base64
import hashlib
import io
import json
import re
import zipfile
from typing import Any

import msgspec
import numpy as np
import safetensors.torch
import torch

from adapter_commons.errors import RequestError
from adapter_commons.identity.adapter import InlinePrompt, Kind
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.sources.peft_folder import is_dense_float
from prompt_adapter.rows import ROWS_KEY
from prompt_adapter.soft.reader import check_takes_soft_prompts

SOFT_PROMPT, PROMPT_EMBEDS = "soft_prompt", "prompt_embeds"
# A float in full, indented on a line of its own.
_BYTES_PER_VALUE = 48
_ROW = msgspec.json.Decoder(list[float] | float)
_NESTED = re.compile(rb"\[\s*\[")
_FORMS = "rows of numbers that are all of one length, or base64 safetensors with one tensor"


def decode_soft_prompt(field: bytes, base: BaseModel, max_tokens: int) -> Any:
    """`field` is JSON. Its size is judged before it is parsed."""
    max_values = max_tokens * base.embedding_width
    brackets = field.count(b"[") + field.count(b"{")
    if (
        len(field) > _BYTES_PER_VALUE * max_values
        or field.count(b",") >= max_values
        or brackets > max_tokens + 2
    ):
        raise _too_many_rows(base, max_tokens)
    if not field.startswith(b'"'):
        try:
            with np.errstate(over="ignore"):
                return torch.from_numpy(_row_by_row(field, base.embedding_width))
        except (ValueError, RecursionError) as error:
            raise _not_numbers() from error
    try:
        (rows,) = safetensors.torch.load(base64.b64decode(json.loads(field))).values()
    except Exception as error:  # safetensors raises its own errors, and a KeyError for a dtype.
        raise RequestError(f"{SOFT_PROMPT} cannot be read; send {_FORMS}") from error
    return rows


def _row_by_row(field: bytes, width: int) -> np.ndarray:
    """In one call, the parser would hold the GIL for a long time, even in a thread."""
    if _NESTED.match(field):
        rows = msgspec.json.decode(field, type=list[msgspec.Raw])
        return np.stack([_row_by_row(bytes(row), width) for row in rows])
    if (values := field.count(b",") + 1) > 16 * width:
        raise RequestError(f"{SOFT_PROMPT} has a row of {values} values; send rows of {width}")
    return np.array(_ROW.decode(field), np.float32)


def _not_numbers() -> RequestError:
    return RequestError(f"{SOFT_PROMPT} is ragged or not numeric; send {_FORMS}")


def inline_prompt(given: Any, base: BaseModel, max_tokens: int) -> InlinePrompt:
    """`given` is a tensor, an array or nested lists. One vector counts as one row."""
    check_takes_soft_prompts(base)
    try:
        rows = (
            given if isinstance(given, torch.Tensor) else torch.tensor(given, dtype=torch.float32)
        )
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise _not_numbers() from error
    if rows.ndim in (2, 3) and not rows.is_nested and rows.shape[-2] > max_tokens:
        raise _too_many_rows(base, max_tokens)
    content = safetensors.torch.save({ROWS_KEY: checked_rows(SOFT_PROMPT, rows, base)})
    return InlinePrompt(
        # Unlike any stored adapter's, whose hashed content starts with a config.
        digest=hashlib.sha256(b"inline" + content).hexdigest(),
        kind=Kind.SOFT_PROMPT,
        peft_type="",
        size_bytes=len(content),
        virtual_tokens=rows.numel() // base.embedding_width,
        content=content,
    )


def checked_rows(field: str, rows: Any, base: BaseModel) -> torch.Tensor:
    """`[tokens, width]` on the CPU, in the model's dtype."""
    if not is_dense_float(rows):
        raise RequestError(f"{field} is sparse or holds no floats; send a dense tensor of floats")
    width = base.embedding_width
    if not rows.numel() or rows.shape[-1:] != (width,) or rows.shape[:-2] not in ((), (1,)):
        raise RequestError(
            f"{field} has shape {list(rows.shape)}; send one or more rows of {width} values"
        )
    if rows.numel() >= base.max_model_len * width:
        raise RequestError(f"{field} fills the context of {base.max_model_len}; send fewer rows")
    cast: torch.Tensor = rows.detach().reshape(-1, width).to("cpu", base.dtype).contiguous()
    if not cast.isfinite().all():
        raise RequestError(
            f"{field} holds values that are NaN or infinite in {base.dtype}; correct them"
        )
    return cast


def check_pickled_rows(payload: str | bytes, base: BaseModel) -> None:
    """Before vLLM reads `prompt_embeds`: it would unpack, and fill in, a tensor of any size."""
    try:
        data = base64.b64decode(payload, validate=True)
        is_zip = data.startswith(b"PK")
        files = zipfile.ZipFile(io.BytesIO(data)).infolist() if is_zip else []
        packed = sum(file.file_size for file in files) > len(data)
        rows = None if packed else torch.load(io.BytesIO(data), "cpu", weights_only=True)
    except Exception as error:  # Unpickling damaged data can raise anything.
        raise RequestError(
            f"{PROMPT_EMBEDS} cannot be read; send what torch.save wrote, in base64"
        ) from error
    if packed or (is_dense_float(rows) and rows.nbytes > len(data)):
        raise RequestError(f"{PROMPT_EMBEDS} is compressed or a view; save a contiguous tensor")
    checked_rows(PROMPT_EMBEDS, rows, base)


def _too_many_rows(base: BaseModel, max_tokens: int) -> RequestError:
    return RequestError(
        f"{SOFT_PROMPT} is over the limit of {max_tokens} rows of {base.embedding_width} values; "
        "send fewer, or restart with a larger --max-prompt-adapter-tokens"
    )
