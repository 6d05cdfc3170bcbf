"""Names the files beside an adapter that may have changed its answers, and are not applied."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from adapter_commons.errors import AdapterError, quote_some
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.sources.companions import other_weights
from adapter_commons.sources.peft_layout import MODEL_CONFIG_FILE, PROCESSOR_FILES
from adapter_commons.tokenizer.files import read_json

# What trainers change in a model's config without changing the shape of any weight.
_ARITHMETIC = (
    *("rope_theta", "partial_rotary_factor", "rms_norm_eps", "hidden_act", "num_experts_per_tok"),
    *("attn_logit_softcapping", "final_logit_softcapping", "use_sliding_window", "sliding_window"),
)


def unapplied_warnings(folder: Path, base: Checkpoint) -> Iterator[str]:
    if weights := other_weights([file.name for file in folder.glob("*")]):
        yield (
            f"the weights in {quote_some(weights)} are not applied; if they were trained with the "
            "adapter, merge them into the base model and serve it on that"
        )
    for name in (MODEL_CONFIG_FILE, *PROCESSOR_FILES):
        try:
            saved = read_json(folder / name)
        except AdapterError as error:
            yield str(error)
            continue
        if saved and (keys := _differing(name, saved, base)):
            yield (
                f"its {name} sets {quote_some(keys)} otherwise than the base model, whose settings "
                "apply; serve it on a base model with the settings of its training"
            )


def _differing(name: str, saved: Mapping[str, Any], base: Checkpoint) -> list[str]:
    if name != MODEL_CONFIG_FILE:
        usual = base.settings(name)
        # Transformers renames its classes from release to release.
        shared = (key for key in saved.keys() & usual if not key.endswith(("_class", "_type")))
        return [key for key in shared if saved[key] != usual[key]]
    if base.config is None:
        return []
    own, usual = _arithmetic(saved), _arithmetic(base.config.get_text_config().to_dict())
    return [key for key in own.keys() & usual if own[key] != usual[key]]


def _arithmetic(config: Mapping[str, Any]) -> dict[str, Any]:
    """Transformers 4 and 5 keep the rotary settings in different places."""
    if isinstance(inner := config.get("text_config"), dict):
        config = inner
    found = {key: config[key] for key in _ARITHMETIC if config.get(key) is not None}
    if found.get("use_sliding_window") is False:
        found.pop("sliding_window", None)
    if "rope_parameters" in config or "rope_scaling" in config:
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if isinstance(rope, dict) and not any(isinstance(each, dict) for each in rope.values()):
            found |= {"rope_type": rope.get("type", "default"), **rope}
    return found
