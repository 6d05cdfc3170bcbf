"""Reads a folder that PEFT's `save_pretrained` wrote, without importing PEFT."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from pydantic import BaseModel, ValidationError
from safetensors.torch import load

from adapter_commons.errors import AdapterError, quote, quote_some

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PICKLED_WEIGHTS_FILE = "adapter_model.bin"
MAX_CONFIG_BYTES = 2**20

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

    @classmethod
    def open(cls, source: Path) -> "PeftFolder":
        """The adapter in `source`, or in its only subfolder that has one."""
        try:
            path = _locate(source)
            if (path / CONFIG_FILE).stat().st_size > MAX_CONFIG_BYTES:
                raise AdapterError(
                    f"{CONFIG_FILE} is over the limit of {MAX_CONFIG_BYTES} bytes; {_SAVE_AGAIN}"
                )
            return cls(path, (path / CONFIG_FILE).read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError as error:
            raise AdapterError(f"{CONFIG_FILE} is not UTF-8; save it as UTF-8") from error
        except OSError as error:
            raise AdapterError(
                f"its folder cannot be read ({error.strerror}); check the path and permissions"
            ) from error

    def config(self, schema: type[ConfigT]) -> ConfigT:
        try:
            return schema.model_validate_json(self.config_text)
        except ValidationError as error:
            first = error.errors()[0]
            key = f"{quote('.'.join(map(str, first['loc'])))}: " if first["loc"] else ""
            raise AdapterError(
                f"{CONFIG_FILE} is not valid ({key}{first['msg']}); correct it, or {_SAVE_AGAIN}"
            ) from error

    def tensors(self) -> dict[str, torch.Tensor]:
        """Every saved tensor, as a dense float32 copy that no longer depends on the file."""
        files = [self.path / name for name in (WEIGHTS_FILE, PICKLED_WEIGHTS_FILE)]
        file = next((file for file in files if file.is_file()), None)
        if file is None:
            raise AdapterError(f"its folder has no {WEIGHTS_FILE}; {_SAVE_AGAIN}")
        try:
            if file.name == WEIGHTS_FILE:
                saved = load(file.read_bytes())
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
        return {name: tensor.detach().float().contiguous() for name, tensor in saved.items()}


def _locate(source: Path) -> Path:
    if not source.is_dir():
        raise AdapterError(
            f"{quote(source.name)} is not a folder; give the folder that holds {CONFIG_FILE}"
        )
    if (source / CONFIG_FILE).is_file():
        return source
    choices = [config.parent for config in source.glob(f"*/{CONFIG_FILE}") if config.is_file()]
    if not choices:
        raise AdapterError(
            f"its folder has no {CONFIG_FILE}; give the folder that PEFT's save_pretrained wrote"
        )
    if len(choices) > 1:
        names = quote_some(choice.name for choice in choices)
        raise AdapterError(f"its folder holds several adapters; give one of the subfolders {names}")
    return choices[0]


def _is_weight(name: object, value: object) -> bool:
    return (
        isinstance(name, str)
        and isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and value.is_cpu
        and value.dtype in _WEIGHT_DTYPES
    )
