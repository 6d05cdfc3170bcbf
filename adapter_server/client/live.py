"""Saves a model or a state dict into a folder that lasts for one add."""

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
        elif _is_sentence_model(source):
            _save_sentence_model(source, config, tokenizer, top)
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
            f"a {type(model).__name__} cannot be added like this; give a PeftModel or a model of "
            "sentence-transformers alone, a state dict with config=, a folder, a Hub id or an "
            "s3:// URL"
        )
    if inner := next((type(each) for each in model.modules() if _is_sentence_model(each)), None):
        raise RequestError(
            f"this PeftModel wraps a {inner.__name__}, and would be saved without its later "
            f"modules and its prompts; train after {inner.__name__}.add_adapter, and give that"
        )
    model.save_pretrained(scratch, selected_adapters=[_only(active)])


def _is_sentence_model(model: Any) -> bool:
    """Told by its class, since a `PeftModel` has every attribute of what it wraps."""
    is_theirs = (
        each.__module__.startswith("sentence_transformers.") for each in type(model).__mro__
    )
    return any(is_theirs) and hasattr(model, "save_pretrained")


def _save_sentence_model(model: Any, config: Any, tokenizer: Any, folder: Path) -> None:
    """A `SentenceTransformer` or a `CrossEncoder`, with its pooling, stages and prompts."""
    kind = type(model).__name__
    if config is not None or tokenizer is not None:
        raise RequestError(f"a {kind} has its own config and tokenizer; leave those out")
    adapted = next((each for each in model.modules() if getattr(each, "peft_config", None)), None)
    if adapted is None:
        raise RequestError(
            f"the {kind} has no PEFT adapter; train one after its add_adapter, or save it and "
            "serve it as the base model of a server of its own"
        )
    # Transformers has a method here, and a `PeftModel` a list.
    active = adapted.active_adapters
    name = _only(active() if callable(active) else active)
    model.save_pretrained(str(folder), create_model_card=False)
    # A `PeftModel` saves all its adapters, and each but "default" into a subfolder.
    for file in list((folder / name).glob("adapter_*")):
        file.replace(folder / file.name)


def _only(active: list[str]) -> str:
    if len(active) != 1:
        raise RequestError(
            f"the model has {len(active)} active adapters; pick one with set_adapter"
        )
    return active[0]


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
