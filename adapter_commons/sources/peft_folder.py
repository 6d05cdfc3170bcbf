"""Reads a folder that PEFT's `save_pretrained` wrote, without importing PEFT."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeGuard, TypeVar

import torch
from pydantic import BaseModel, ValidationError
from safetensors import safe_open

from adapter_commons.errors import AdapterError, first_complaint, quote_some, reading_source
from adapter_commons.sources.peft_layout import (
    CONFIG_FILE,
    PICKLED_WEIGHTS_FILE,
    SHARD,
    WEIGHTS_FILE,
    WHOLE_MODEL_FILES,
    check_size,
    check_sizes,
    check_text_size,
    shards_among,
)

_SAVE_AGAIN = "copy the adapter again, or save it again with PEFT's save_pretrained"
_WEIGHT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class PeftConfig(BaseModel, frozen=True):
    """The keys that every type has. Unknown keys are ignored, as PEFT ignores them."""

    peft_type: str
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    peft_version: str | None = None
    modules_to_save: list[str] | None = None


ConfigT = TypeVar("ConfigT", bound=PeftConfig)


@dataclass(frozen=True)
class PeftFolder:
    path: Path
    config_text: str
    max_bytes: int

    @classmethod
    def open(cls, folder: Path, max_bytes: int) -> "PeftFolder":
        return cls(folder, read_text(folder / CONFIG_FILE), max_bytes)

    def config(self, schema: type[ConfigT]) -> ConfigT:
        with validating(CONFIG_FILE, f"correct it, or {_SAVE_AGAIN}"):
            return schema.model_validate_json(self.config_text)

    def tensors(self) -> dict[str, torch.Tensor]:
        with reading_source():
            for name in (WEIGHTS_FILE, PICKLED_WEIGHTS_FILE):
                if (self.path / name).is_file():
                    return read_tensors(self.path / name, self.max_bytes)
            if shards := shards_among(file.name for file in self.path.glob("adapter_model-*")):
                return _read_shards(self.path, shards, self.max_bytes)
            whole = [name for name in WHOLE_MODEL_FILES if (self.path / name).is_file()]
        if whole:
            raise AdapterError(
                f"its folder has a whole model's {whole[0]}, and no {WEIGHTS_FILE}; serve it as "
                "a base model, or save the adapter alone with PEFT's save_pretrained"
            )
        raise AdapterError(f"its folder has no {WEIGHTS_FILE}; {_SAVE_AGAIN}")


def _read_shards(folder: Path, names: list[str], max_bytes: int) -> dict[str, torch.Tensor]:
    numbers = [tuple(map(int, match.groups())) for match in map(SHARD.fullmatch, names) if match]
    if numbers != [(at + 1, len(names)) for at in range(len(names))]:
        raise AdapterError(
            f"its weights are split into shards, and {quote_some(names)} are not all the shards "
            f"of one save; {_SAVE_AGAIN}"
        )
    check_sizes({name: (folder / name).stat().st_size for name in names}, max_bytes)
    tensors: dict[str, torch.Tensor] = {}
    for name in names:
        shard = read_tensors(folder / name, max_bytes)
        if twice := shard.keys() & tensors.keys():
            raise AdapterError(f"{quote_some(twice)} are in two of its shards; {_SAVE_AGAIN}")
        tensors |= shard
    return tensors


@contextmanager
def validating(file: str, remedy: str = "correct or remove it") -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise AdapterError(f"{file} is not valid ({first_complaint(error)}); {remedy}") from error


def read_text(file: Path) -> str:
    try:
        with reading_source():
            check_text_size(file.name, file.stat().st_size)
            text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise AdapterError(f"{file.name} is not UTF-8; save it as UTF-8") from error
    if text.startswith("version https://git-lfs."):
        raise AdapterError(f"{file.name} is a Git LFS pointer, not the file; run `git lfs pull`")
    return text


def read_tensors(file: Path, max_bytes: int) -> dict[str, torch.Tensor]:
    """Dense float32 copies that no longer depend on the file. A lone tensor gets its name."""
    with reading_source():
        check_size(file.name, file.stat().st_size, max_bytes)
    try:
        if file.suffix == ".safetensors":
            # Not mapped, since the file may shrink meanwhile. One tensor at a time, since each
            # read holds the GIL.
            with safe_open(file, "pt", backend="pread") as opened:
                saved = {name: opened.get_tensor(name) for name in opened.offset_keys()}
        else:
            loaded = torch.load(file, map_location="cpu", weights_only=True)
            saved = {file.name: loaded} if isinstance(loaded, torch.Tensor) else dict(loaded)
    except Exception as error:  # Unpickling a damaged file can raise anything.
        raise AdapterError(
            f"{file.name} cannot be read as tensors ({type(error).__name__}): it may be cut "
            f"short, unreadable or a Git LFS pointer; {_SAVE_AGAIN}"
        ) from error
    if odd := [str(name) for name, value in saved.items() if not _is_weight(name, value)]:
        raise AdapterError(f"{quote_some(odd)} must be dense floating-point tensors; {_SAVE_AGAIN}")
    # AdaLoRA prunes some of its tensors to nothing, but they keep their second dimension.
    if not saved or any(tensor.shape == (0,) for tensor in saved.values()):
        raise AdapterError(
            f"{file.name} holds empty tensors, as DeepSpeed ZeRO-3 and FSDP leave them when the "
            "weights are not gathered; save it again with all weights gathered "
            "(stage3_gather_16bit_weights_on_model_save)"
        )
    # A pickled tensor can be a view that is far larger than its file.
    check_size(file.name, sum(tensor.nbytes for tensor in saved.values()), max_bytes)
    return {name: tensor.detach().float().contiguous() for name, tensor in saved.items()}


def is_dense_float(value: object) -> TypeGuard[torch.Tensor]:
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested)
        and value.dtype in _WEIGHT_DTYPES
    )


def _is_weight(name: object, value: object) -> bool:
    return isinstance(name, str) and is_dense_float(value)
