"""Finds an architecture's switches in what the two libraries read, and another value for each."""

import ast
import inspect
import sys
from collections.abc import Iterator
from typing import Any

from vllm.model_executor.model_loader.utils import get_model_cls

from adapter_server.bridge.frontend.proving.setting import Setting
from adapter_server.proof.shrinking import HIDDEN, Settings
from adapter_server.proof.switches import NO_ARITHMETIC, is_read_by_transformers

# The settings that one turn changes, by the switch's name.
Turns = dict[str, Settings]
_WINDOW, _TRAINED, _FACTOR = 4096, 8192, 4.0
_ACTIVATIONS = ("_act", "activation", "activation_function")
# For a setting that is None by default, the end of its name tells what it takes.
_VALUES = {
    "softcapping": 2.0,
    "clip_qkv": 1.0,
    "sliding_window": _WINDOW,
    "logit_scale": 0.5,
    "rms_norm_eps": 0.05,
    "_bias": True,
}
# vLLM applies these to every model, outside the model's own code.
_READ_BY_VLLM_FOR_ALL: Settings = {"sliding_window": None, "partial_rotary_factor": 1.0}


def groups_of_turns(setting: Setting, plain: Settings) -> list[Turns]:
    """Each group is one case. A config has one kind of rotary scaling, so those set the number."""
    text = setting.design.config.get_text_config()
    usual = plain.get("text_config", plain)
    ropes = [{f"rope_type={kind}": turn} for kind, turn in _ropes(usual, text)]
    groups: list[Turns] = [*ropes[:4], {}, {}, {}, {}][:4]
    turns = dict(_transformers_turns(setting, usual))
    # vLLM's own layers mostly have one activation, so another would take its whole group along.
    activations = {name: turns.pop(name) for name in list(turns) if name.endswith(_ACTIVATIONS)}
    for at, (name, turn) in enumerate(turns.items()):
        groups[at % len(groups)][name] = turn
    shapes = dict(*ropes[4:]) | dict(_shapes(usual, text))
    return list(filter(None, (*groups, shapes, activations, dict(_vllm_turns(setting, usual)))))


def _transformers_turns(setting: Setting, usual: Settings) -> Iterator[tuple[str, Settings]]:
    for key, value in usual.items():
        if NO_ARITHMETIC.fullmatch(key) or not is_read_by_transformers(key, setting.design):
            continue
        if key == "use_sliding_window":
            first = {"max_window_layers": 1} if "max_window_layers" in usual else {}
            yield key, {key: True, "sliding_window": _WINDOW, **first}
        elif key == "enable_moe_block":
            yield (
                key,
                {key: True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64},
            )
        elif key == "attention_k_eq_v":
            yield key, {key: True, "num_global_key_value_heads": 1}
        elif key in ("rope_theta", "partial_rotary_factor", "sliding_window") and (
            "use_sliding_window" in usual or key != "sliding_window"
        ):
            continue
        elif (other := _other(key, value)) != value:
            yield key, {key: other}


def _other(key: str, value: Any) -> Any:
    if isinstance(value, bool):
        return not value
    if isinstance(value, float) and key.endswith(("eps", "epsilon")):
        return 0.05
    if value is None or value == 0.0 or "softcapping" in key:
        return next((each for end, each in _VALUES.items() if key.endswith(end)), value)
    if isinstance(value, float):
        return value * 0.75
    if isinstance(value, list) and key.endswith("multipliers"):
        return [each * (0.5 + at / 4) for at, each in enumerate(value)]
    if isinstance(value, str) and key.endswith(_ACTIVATIONS):
        return "silu" if "gelu" in value else "gelu"
    if isinstance(value, int) and "shared_experts" in key:
        return 1 if value != 1 else 2
    others = {
        "sliding_window": None,
        "q_lora_rank": None,
        "query_pre_attn_scalar": 144,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "shared_intermediate_size": 0 if value else 128,
        "decoder_sparse_step": 2,
        "topk_group": 1,
        "position_embedding_type": "rope",
        "expert_selection_fn": "sigmoid",
        "shared_expert_combination_strategy": "sum",
    }
    return others.get(key, value)


def _ropes(usual: Settings, config: Any) -> Iterator[tuple[str, Settings]]:
    if not (rope := usual.get("rope_parameters")):
        return
    is_nested = "full_attention" in rope
    own = rope["full_attention"] if is_nested else rope
    kept: Settings = {"rope_theta": 500.0}
    if "partial_rotary_factor" in own and own["rope_type"] != "proportional":
        kept["partial_rotary_factor"] = own["partial_rotary_factor"]
    size = usual.get("qk_rope_head_dim") or _head_size(usual, config)
    pairs = int(size * own.get("partial_rotary_factor", 1)) // 2
    scaled = {"factor": _FACTOR, "original_max_position_embeddings": _TRAINED}
    kinds: dict[str, Settings] = {
        "linear": {"factor": _FACTOR},
        "yarn": scaled,
        "llama3": scaled | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
        "longrope": scaled
        | {"short_factor": [1 + at / pairs for at in range(pairs)], "long_factor": [3.0] * pairs},
        "dynamic": {"factor": _FACTOR},
    }
    for kind, options in kinds.items():
        turned = {"rope_type": kind, **kept, **options}
        turn = {"rope_parameters": rope | {"full_attention": turned} if is_nested else turned}
        if "original_max_position_embeddings" in options:
            turn["max_position_embeddings"] = int(_TRAINED * _FACTOR)
            turn |= dict.fromkeys(usual.keys() & {"original_max_position_embeddings"}, _TRAINED)
        yield kind, turn


def _shapes(usual: Settings, config: Any) -> Iterator[tuple[str, Settings]]:
    """Heads of the other common size, and as many keys as queries."""
    if "kv_lora_rank" in usual or not getattr(config, "num_attention_heads", 0):
        return
    if usual.get("num_key_value_heads", 1) != 1:
        yield "num_key_value_heads", {"num_key_value_heads": config.num_attention_heads}
    if not any("mamba" in key or key == "v_head_dim" for key in usual):
        size = 128 if _head_size(usual, config) == 64 else 64
        widths = usual.keys() & {*HIDDEN, "word_embed_proj_dim"}
        turn = dict.fromkeys(sorted(widths), size * config.num_attention_heads)
        yield "head_dim", turn | ({"head_dim": size} if "head_dim" in usual else {})


def _head_size(usual: Settings, config: Any) -> int:
    return int(usual.get("head_dim") or config.hidden_size // config.num_attention_heads)


def _vllm_turns(setting: Setting, usual: Settings) -> Iterator[tuple[str, Settings]]:
    """vLLM reads these with `getattr(config, name, default)`, and Transformers not at all."""
    defaults = dict(_READ_BY_VLLM_FOR_ALL) if "rope_parameters" in usual else {}
    classes = get_model_cls(setting.config).__mro__
    for module in sorted({c.__module__ for c in classes if ".models." in c.__module__}):
        for call in ast.walk(ast.parse(inspect.getsource(sys.modules[module]))):
            match call:
                case ast.Call(
                    ast.Name("getattr"), [owner, ast.Constant(str(key)), ast.Constant(value)]
                ) if ast.unparse(owner).endswith(("config", "config)")):
                    defaults.setdefault(key, value)
    for key, value in defaults.items():
        # Transformers reads `is_causal` in the code that all its models share.
        is_read = key in (*usual, "is_causal") or is_read_by_transformers(key, setting.design)
        other = 0.5 if "partial" in key else _other(key, value)
        if not (is_read or NO_ARITHMETIC.fullmatch(key) or other in (value, None)):
            yield f"{key} (vLLM's)", {key: other}
