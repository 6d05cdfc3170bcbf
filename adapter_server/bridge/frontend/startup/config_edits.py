"""Edits the model's config as vLLM reads it, so that vLLM computes what Transformers does."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adapter_commons.identity.checkpoint import Checkpoint, transformers_class
from adapter_server.bridge.messages import SCALES_BY_LAYER
from adapter_server.proof.shrinking import Settings, load
from adapter_server.proof.verdict import Remedy

_TUNING = "attn_temperature_tuning"


def edit_config(flags: Namespace, config: Any, remedy: Remedy) -> None:
    """`config` is the `ModelConfig` of the flags as they are."""
    text = config.hf_text_config
    if remedy.uses_transformers:
        flags.model_impl = "transformers"
    elif not config.using_transformers_backend() and (edits := _translated(text)):
        edits = edits if text is config.hf_config else {"text_config": edits}
        flags.hf_overrides = overridden(flags.hf_overrides, edits)
    if hasattr(text, _TUNING):
        # vLLM would turn Llama 4's on or off by the length of the context.
        tuning = {_TUNING: getattr(text, _TUNING)}
        flags.override_generation_config = flags.override_generation_config | tuning
    if remedy.hidden_keys:
        flags.hf_overrides = _Edit(flags.hf_overrides, remedy.hidden_keys)


def _translated(text: Any) -> dict[str, Any]:
    """Settings that vLLM's own layers take in other words than Transformers saves."""
    rope = getattr(text, "rope_parameters", None) or {}
    if beta := rope.get("llama_4_scaling_beta"):
        trained = {key: rope[key] for key in ("original_max_position_embeddings",)}
        return {"llama_4_scaling": {"beta": beta, **trained}}
    if text.model_type in ("cohere2", "cohere2_moe") and text.sliding_window:
        # vLLM's window there is one token longer than the config says.
        return {"sliding_window": text.sliding_window - 1}
    if text.model_type == "deepseek_v2" and text.norm_topk_prob:
        # Transformers never normalises this model's weights of experts.
        return {"norm_topk_prob": False}
    if text.model_type == "gpt2" and (
        text.reorder_and_upcast_attn or text.scale_attn_by_inverse_layer_idx
    ):
        # vLLM refuses both. The first changes only rounding, and the worker applies the second.
        edits = dict.fromkeys(("reorder_and_upcast_attn", "scale_attn_by_inverse_layer_idx"), False)
        return edits | {SCALES_BY_LAYER: text.scale_attn_by_inverse_layer_idx}
    return {}


def saved_settings(args: Namespace, config: Any) -> Settings:
    """The model's `config.json`. vLLM has a local copy of one that lies in a bucket."""
    source = args.hf_config_path or (config.model if Path(config.model).is_dir() else args.model)
    return Checkpoint(source, args.revision, args.download_dir).saved_config


def complete_overrides(args: Namespace, config: Any) -> Settings:
    """`--hf-overrides`, with all that Transformers would derive from them in `config.json`.

    vLLM sets them on a finished config, where a new `rope_scaling` would lose `rope_theta`.
    """
    saved = saved_settings(args, config)
    try:
        config_class = transformers_class(saved["architectures"][0]).config_class
        before, after = (
            load(each, config_class).to_dict()
            for each in (saved, overridden(saved, args.hf_overrides))
        )
    except Exception:  # The proof meets the same error, and explains it.
        return dict(args.hf_overrides)
    return overridden(args.hf_overrides, _changed(before, after))


def _changed(before: Settings, after: Settings) -> Settings:
    return {
        key: _changed(before[key], value) if _is_nested(key, value, before) else value
        for key, value in after.items()
        if value != before.get(key)
    }


def overridden(settings: Settings, overrides: Settings) -> Settings:
    """As vLLM applies `--hf-overrides`: it replaces at the top, and merges in nested configs."""
    result = dict(settings)
    if "rope_parameters" in overrides:
        # Transformers would prefer the old name of this key.
        result.pop("rope_scaling", None)
    for key, value in overrides.items():
        result[key] = _merged(settings[key], value) if _is_nested(key, value, settings) else value
    return result


def _merged(settings: Settings, overrides: Settings) -> Settings:
    result = {**settings, **overrides}
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(settings.get(key), dict):
            result[key] = _merged(settings[key], value)
    return result


def _is_nested(key: str, value: Any, settings: Settings) -> bool:
    return (
        key.endswith("_config") and isinstance(value, dict) and isinstance(settings.get(key), dict)
    )


@dataclass(frozen=True)
class _Edit:
    """Takes the place of the user's `--hf-overrides`, and travels to the engine's processes."""

    overrides: Mapping[str, Any]
    hidden_keys: tuple[str, ...]

    def __call__(self, config: Any) -> Any:
        _update(config, self.overrides)
        text = config.get_text_config()
        for key in self.hidden_keys:
            vars(text).pop(key, None)
            (getattr(text, "rope_parameters", None) or {}).pop(key, None)
        return config


def _update(config: Any, overrides: Mapping[str, Any]) -> None:
    for key, value in overrides.items():
        if isinstance(value, dict) and hasattr(nested := getattr(config, key, None), "to_dict"):
            _update(nested, value)
        else:
            setattr(config, key, value)
