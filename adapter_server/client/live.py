"""Saves a `PeftModel` or a state dict into a folder that lasts for one add."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from adapter_commons.errors import RequestError
from adapter_commons.sources.peft_layout import CONFIG_FILE, WEIGHTS_FILE, locate


def is_live(source: object, config: object, tokenizer: object) -> bool:
    """False for a path, a Hub id or a URL."""
    if not isinstance(source, str | PathLike):
        return True
    if config is not None or tokenizer is not None:
        raise RequestError("a saved adapter has its own config and tokenizer; leave those out")
    return False


@contextmanager
def saved(source: Any, config: Any, tokenizer: Any) -> Iterator[Path]:
    with TemporaryDirectory() as scratch:
        # One level down, since the folder above an adapter's may count as a part of it.
        (top := Path(scratch, "adapter")).mkdir()
        if isinstance(source, Mapping):
            _save_state(source, config, top)
        else:
            _save_model(source, config, str(top))
        folder = locate(top)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        yield folder


def _save_model(model: Any, config: Any, scratch: str) -> None:
    active = getattr(model, "active_adapters", None)
    if not isinstance(active, list) or config is not None:
        raise RequestError(
            f"a {type(model).__name__} cannot be added like this; give a PeftModel alone, a state "
            "dict with config=, a folder, a Hub id or an s3:// URL"
        )
    if len(active) != 1:
        raise RequestError(
            f"the model has {len(active)} active adapters; pick one with set_adapter"
        )
    model.save_pretrained(scratch, selected_adapters=active)


def _save_state(state: Mapping[str, Any], config: Any, folder: Path) -> None:
    from safetensors.torch import save_file

    if config is None:
        raise RequestError("a state dict does not tell its scale or type; give its config= too")
    fields = config if isinstance(config, Mapping) else config.to_dict()
    (folder / CONFIG_FILE).write_text(json.dumps(fields, default=sorted))
    # Copies, since tied weights share their memory.
    tensors = {
        key: value.detach().to("cpu", copy=True).contiguous() for key, value in state.items()
    }
    save_file(tensors, folder / WEIGHTS_FILE)
