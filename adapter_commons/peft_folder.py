"""Reads a folder that PEFT's `save_pretrained` wrote, without importing PEFT."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from pydantic import BaseModel, ValidationError
from safetensors import safe_open

from adapter_commons.errors import AdapterError, first_complaint, quote_some, reading_source
from adapter_commons.peft_layout import (
    CONFIG_FILE,
    PICKLED_WEIGHTS_FILE,
    WEIGHTS_FILE,
    check_size,
    locate,
)

_SAVE_AGAIN = "copy the adapter again, or save it again with PEFT's save_pretrained"
_WEIGHT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class PeftConfig(BaseModel, frozen=True):
    """The keys that every type has. Unknown keys are ignored, as PEFT ignores them."""

    peft_type: str
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    peft_version: str | None = None


ConfigT = TypeVar("ConfigT", bound=PeftConfig)


@dataclass(frozen=True)
class PeftFolder:
    path: Path
    config_text: str
    max_bytes: int

    @classmethod
    def open(cls, source: Path, max_bytes: int) -> "PeftFolder":
        """The adapter in `source`, or in its only subfolder that has one."""
        try:
            with reading_source():
                config = locate(source) / CONFIG_FILE
                check_size(CONFIG_FILE, config.stat().st_size, max_bytes)
                return cls(config.parent, config.read_text(encoding="utf-8-sig"), max_bytes)
        except UnicodeDecodeError as error:
            raise AdapterError(f"{CONFIG_FILE} is not UTF-8; save it as UTF-8") from error

    def config(self, schema: type[ConfigT]) -> ConfigT:
        try:
            return schema.model_validate_json(self.config_text)
        except ValidationError as error:
            raise AdapterError(
                f"{CONFIG_FILE} is not valid ({first_complaint(error)}); correct it, or "
                f"{_SAVE_AGAIN}"
            ) from error

    def tensors(self) -> dict[str, torch.Tensor]:
        """Every saved tensor, as a dense float32 copy that no longer depends on the file."""
        files = [self.path / name for name in (WEIGHTS_FILE, PICKLED_WEIGHTS_FILE)]
        with reading_source():
            file = next((file for file in files if file.is_file()), None)
            if file is None:
                raise AdapterError(f"its folder has no {WEIGHTS_FILE}; {_SAVE_AGAIN}")
            check_size(file.name, file.stat().st_size, self.max_bytes)
        try:
            if file.name == WEIGHTS_FILE:
                # Not mapped, since the file may shrink meanwhile. One tensor at a time, since
                # each read holds the GIL.
                with safe_open(file, "pt", backend="pread") as opened:
                    saved = {name: opened.get_tensor(name) for name in opened.offset_keys()}
            else:
                saved = dict(torch.load(file, map_location="cpu", weights_only=True))
        except Exception as error:  # Unpickling a damaged file can raise anything.
            raise AdapterError(
                f"{file.name} cannot be read as tensors ({type(error).__name__}): it may be cut "
                f"short, unreadable or a Git LFS pointer; {_SAVE_AGAIN}"
            ) from error
        if odd := [str(name) for name, value in saved.items() if not _is_weight(name, value)]:
            raise AdapterError(
                f"{quote_some(odd)} must be dense floating-point tensors; {_SAVE_AGAIN}"
            )
        # A pickled tensor can be a view that is far larger than its file.
        check_size(file.name, sum(tensor.nbytes for tensor in saved.values()), self.max_bytes)
        return {name: tensor.detach().float().contiguous() for name, tensor in saved.items()}


def _is_weight(name: object, value: object) -> bool:
    return (
        isinstance(name, str)
        and isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and value.is_cpu
        and value.dtype in _WEIGHT_DTYPES
    )
