"""Turns a model's config into that of its miniature.

The miniature keeps every switch, the size of a head, the number of heads that share a key, each
kind of layer, and how widths align. It loses depth, width, experts and vocabulary. Windows and
other lengths shrink until a short prompt crosses them.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, fields
from math import gcd
from typing import Any

# As in `config.json`.
Settings = dict[str, Any]

LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
HIDDEN = ("hidden_size", "n_embd", "n_embed", "d_model")
QUERY_HEADS = ("num_attention_heads", "n_head", "n_heads", "swa_num_attention_heads")
KEY_HEADS = (
    *("num_key_value_heads", "num_kv_heads", "kv_n_heads"),
    *("num_global_key_value_heads", "swa_num_key_value_heads"),
)
_LINEAR_HEADS = ("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_CHOSEN = (
    *("num_experts_per_tok", "num_experts_per_token", "top_k_experts"),
    *("moe_k", "moe_topk", "moe_top_k"),
)
_GROUPS = ("n_group", "num_expert_group", "n_groups", "mamba_n_groups")
# Each of these lists the numbers of some layers.
SOME_LAYERS = (
    *("moe_layers", "mlp_only_layers", "full_attn_idxs", "hybrid_layer_ids"),
    *("local_layer_ids", "per_layer_config"),
)
# From this layer on, all are of another kind.
_FIRST_LAYERS = (
    *("first_k_dense_replace", "num_dense_layers", "max_window_layers"),
    "moe_layer_start_index",
)
# Every so many layers, one is of another kind.
_PERIODS = ("decoder_sparse_step", "moe_layer_interval", "moe_layer_freq", "expert_layer_period")
_SPARSITY = "activation_sparsity_pattern"
_WINDOWS = ("sliding_window", "sliding_window_size", "floor_scale", "index_topk")
TRAINED, _POSITIONS = "original_max_position_embeddings", "max_position_embeddings"
_TOWER_DEPTHS = ("num_hidden_layers", "depth", "conf_num_hidden_layers")
# The weights of a miniature are plain, and Transformers' own code runs them.
_LEFT_OUT = ("quantization_config", "compression_config", "auto_map")

_PROPORTIONAL = {
    "falcon": ("ffn_hidden_size",),
    **dict.fromkeys(("mamba", "falcon_mamba"), ("intermediate_size",)),
}

CONTEXT, WINDOW, TRAINED_LENGTH = 192, 24, 64
_ALIGNMENT = 64
# A proof's texts have only ids below this one.
TEXT_TOKENS = 256


@dataclass(frozen=True)
class Bounds:
    """What the real server's flags ask of its miniature."""

    context: int
    ranks: int = 1
    block_size: int = 32


def shrink(settings: Settings, config_class: Any, bounds: Bounds) -> tuple[Settings, int]:
    """Returns the miniature's settings and its context. Keys that need no change stay as typed."""
    config = load(settings, config_class)
    small = {key: value for key, value in settings.items() if key not in _LEFT_OUT}
    text = config.get_text_config()
    for name in config.sub_configs:
        if (tower := getattr(config, name, None)) and tower is not text and text is not config:
            depths: Settings = {key: 1 for key in _TOWER_DEPTHS if key in tower.to_dict()}
            # timm builds Gemma 3n's tower, and takes no depth for it.
            if tower.model_type == "gemma3n_vision":
                depths = {"model_args": {"channel_multiplier": 0.05}}
            small[name] = settings.get(name, {}) | depths
    if text is config:
        small, context = _shrink_text(small, text, bounds)
    else:
        name = next(name for name in config.sub_configs if getattr(config, name) is text)
        # An older config has the text model's settings at its top.
        flat = {key: small.pop(key) for key in _text_keys(small, config) if name not in settings}
        small[name], context = _shrink_text(settings.get(name, flat), text, bounds)
        # The marks of images and sounds must stay within the vocabulary, and out of any text.
        marks = [k for k, v in config.to_dict().items() if re.search("token_(id|index)$", k) and v]
        small |= {key: TEXT_TOKENS + at for at, key in enumerate(marks)}
    return small, context


def load(settings: Settings, config_class: Any) -> Any:
    """Transformers changes the dictionaries that it is given, so it gets a copy."""
    return config_class.from_dict(deepcopy(settings))


def _text_keys(settings: Settings, config: Any) -> list[str]:
    own = {"model_type", "architectures", *(field.name for field in fields(config))}
    return [key for key in settings if key not in own]


def _shrink_text(settings: Settings, config: Any, bounds: Bounds) -> tuple[Settings, int]:
    known = settings | config.to_dict()
    changes = _fewer_layers(known, config)
    changes |= _narrower(known | changes, bounds.ranks)
    changes |= _shorter_windows(known, bounds) | _smaller_parts(known | changes, bounds.ranks)
    for name in config.sub_configs:
        changes[name] = settings.get(name, {}) | _smaller_parts(known[name], bounds.ranks)
        if known[name].get("kv_n_heads", 1) > 1:
            share = changes.get("n_heads", known["n_heads"]) / known["n_heads"]
            changes[name]["kv_n_heads"] = max(int(known[name]["kv_n_heads"] * share), 1)
    changes = {key: value for key, value in changes.items() if value != known.get(key)}
    for alias, key in config.attribute_map.items():
        if alias in settings and key in changes:
            changes[alias] = changes[key]
    small, context = _shorter_context(settings | changes, known, bounds.context)
    # A saved config also holds sizes that Transformers derives from the others.
    free = {field.name for field in fields(config)} | changes.keys()
    sizes = {key for key, value in small.items() if type(value) is int and key not in free}
    derived = load({key: small[key] for key in small.keys() - sizes}, type(config)).to_dict()
    return small | {key: derived[key] for key in sizes - {TRAINED} if derived.get(key)}, context


def _fewer_layers(known: Settings, config: Any) -> Settings:
    """The first layers stay, as many as it takes to have one of each kind."""
    depth = next((known[key] for key in LAYERS if key in known), None) or config.num_hidden_layers
    if stack := known.get("num_layers_per_stack"):
        # This model runs its layers several times over.
        return {"num_layers_per_stack": 1, "num_hidden_layers": depth // stack}
    lists = {
        key: value
        for key, value in known.items()
        if isinstance(value, list | tuple) and len(value) == depth and key not in SOME_LAYERS
        if depth > 5 or key.endswith(("types", "type", "layers", "theta", "per_layer", "_size"))
    }
    lists.pop(_SPARSITY, None)
    lists |= {key: known[key] for key in ("hybrid_override_pattern",) if key in known}
    chosen = {key: known[key] for key in SOME_LAYERS if known.get(key)}
    columns = [
        *lists.values(),
        *([at in map(int, c) for at in range(depth)] for c in chosen.values()),
    ]
    with suppress(AttributeError):
        columns.append(config.layers_block_type)
    kinds = [*zip(*columns, strict=False)]
    firsts = {key: known[key] for key in _FIRST_LAYERS if 0 < (known.get(key) or 0) < depth}
    if not known.get("use_sliding_window"):
        firsts.pop("max_window_layers", None)
    count = max(
        [
            2,
            *(kinds.index(kind) + 1 for kind in kinds),
            *(first + 1 for first in firsts.values()),
            *(known[key] for key in _PERIODS if isinstance(known.get(key), int)),
        ]
    )
    changes: Settings = {}
    if known.get("num_kv_shared_layers"):
        changes["num_kv_shared_layers"], count = count, 2 * count
    if count >= depth:
        return {}
    changes |= {key: value[:count] for key, value in lists.items()}
    if sparsity := known.get(_SPARSITY):
        # Gemma 3n changes it only once, far into the model.
        changes[_SPARSITY] = [sparsity[at * depth // count] for at in range(count)]
    for key, layers in chosen.items():
        kept = [at for at in layers if int(at) < count]
        changes[key] = {at: layers[at] for at in kept} if isinstance(layers, dict) else kept
    if known.get("moe_layer_end_index", 0) >= count:
        changes["moe_layer_end_index"] = count - 1
    return changes | {key: count for key in LAYERS if known.get(key) == depth}


def _narrower(known: Settings, ranks: int) -> Settings:
    """All numbers of heads shrink by one factor, so their ratios stay."""
    width_name = next(key for key in HIDDEN if key in known)
    width, heads = known[width_name], next((known[k] for k in QUERY_HEADS if known.get(k)), 0)
    changes = _fewer_heads(
        known, (*QUERY_HEADS, *KEY_HEADS, "num_attention_heads_per_layer"), ranks
    )
    changes |= _fewer_heads(known, _LINEAR_HEADS, ranks)
    fewer = next((changes[key] for key in QUERY_HEADS if key in changes), heads)
    head_size = known.get("head_dim")
    if heads and not known.get("kv_lora_rank") and head_size in (None, width / heads):
        narrow = width * fewer // heads
    else:
        narrow = min(width, 256 + width % _ALIGNMENT)
        # A model that derives its head size would otherwise be right by chance.
        narrow += 128 * (narrow == fewer * (head_size or 0))
    changes |= {key: narrow for key in HIDDEN if key in known}
    # vLLM derives some of these from the width.
    proportional = _PROPORTIONAL.get(known["model_type"], ())
    for key in ("word_embed_proj_dim", "conv_dim", "block_dim", *proportional):
        if known.get(key):
            changes[key] = known[key] * narrow // width
    return changes | _fewer_state_heads(known, narrow / width, ranks)


def _fewer_heads(known: Settings, keys: tuple[str, ...], ranks: int) -> Settings:
    """A single head stays one. Some layers may have numbers of their own."""
    own = known.get("per_layer_config") or {}
    counts = [part[key] for part in (known, *own.values()) for key in keys if part.get(key)]
    flat = [n for count in counts for n in (count if _is_list(count) else [count])]
    unit = gcd(*(n for n in flat if n > 1)) or 1
    kept = min(unit, max(2, ranks))

    def fewer(count: Any) -> Any:
        return list(map(fewer, count)) if _is_list(count) else max(count * kept // unit, 1)

    def of(part: Settings) -> Settings:
        return {key: fewer(part[key]) for key in keys if part.get(key)}

    layers = {at: part | of(part) for at, part in own.items()}
    return of(known) | ({"per_layer_config": layers} if layers != own else {})


def _fewer_state_heads(known: Settings, share: float, ranks: int) -> Settings:
    """Most Mamba layers must be a multiple of the model's width wide. The others say how wide."""
    if known.get("mamba_d_ssm"):
        heads = min(known["mamba_n_heads"], max(8, ranks))
        width = known["mamba_d_ssm"] * heads // known["mamba_n_heads"]
        return {"mamba_n_heads": heads, "mamba_d_ssm": width}
    if "mamba_num_heads" in known:
        return {"mamba_num_heads": min(known["mamba_num_heads"], max(8, ranks))}
    keys = ("mamba_n_heads", "n_mamba_heads", "num_heads")
    return {key: max(round(known[key] * share), 1) for key in keys if key in known}


def _smaller_parts(known: Settings, ranks: int) -> Settings:
    changes: Settings = {}
    for key, value in known.items():
        if key.endswith("token_id") and key[:3] in ("pad", "bos", "eos", "eod", "sep"):
            changes[key] = value and 0
        elif not value or not (type(value) is int or _is_list(value)):
            continue
        elif "vocab_size" in key:
            changes[key] = _at_most(value, 512)
        elif is_inner_width(key) and key not in _PROPORTIONAL.get(known.get("model_type", ""), ()):
            changes[key] = _at_most(value, 128 * ranks)
        elif key == "q_lora_rank":
            changes[key] = _at_most(value, 128)
        elif key in _EXPERTS:
            changes[key] = _at_most(value, max(8, ranks), 1)
        elif key in (*_CHOSEN, "zero_expert_num"):
            changes[key] = _at_most(value, 3, 1)
        elif key in _GROUPS:
            changes[key] = min(value, max(2, ranks))
    groups = next((key for key in _GROUPS[:2] if known.get(key)), None)
    if groups and known.get("topk_group"):
        changes["topk_group"] = max(known["topk_group"] * changes[groups] // known[groups], 1)
    return changes


def is_inner_width(key: str) -> bool:
    return (
        "intermediate_size" in key
        or key.endswith(("ffn_hidden_size", "_ff_dim"))
        or key in ("ffn_dim", "n_inner", "expert_hidden_dim")
    )


def _shorter_windows(known: Settings, bounds: Bounds) -> Settings:
    """A window that the real context never fills stays as it is."""
    lengths = dict.fromkeys(_WINDOWS, WINDOW) | {"attention_chunk_size": max(bounds.block_size, 32)}
    lengths |= dict.fromkeys(("chunk_size", "mamba_chunk_size"), 64)
    return {
        key: short
        for key, short in lengths.items()
        if type(known.get(key)) is int and short < known[key] < bounds.context
    }


def _shorter_context(settings: Settings, known: Settings, context: int) -> tuple[Settings, int]:
    """Rotary scaling keeps its ratio to the length that the model was first trained for."""
    positions, context = known.get(_POSITIONS), max(context, TRAINED_LENGTH)
    if trained := next(_find(settings, TRAINED), None) or known.get(TRAINED):
        lengths = {key: known[key] for key in (TRAINED, _POSITIONS) if known.get(key)}
        share = min(TRAINED_LENGTH / trained, 1)
        short = TRAINED_LENGTH if context <= trained else max(int(context * share), TRAINED_LENGTH)
        return _scaled(settings | lengths, share), min(short, context, CONTEXT)
    shorter = {_POSITIONS: min(positions, 512)} if positions else {}
    return settings | shorter, min(context, CONTEXT)


def _find(settings: Settings, wanted: str) -> Iterator[Any]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _find(value, wanted)
        elif key == wanted and value:
            yield value


def _scaled(settings: Settings, share: float) -> Settings:
    def scaled(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _scaled(value, share)
        # YaRN counts turns within the trained length.
        if key in ("beta_fast", "beta_slow") and {"beta_fast", "beta_slow"} <= settings.keys():
            return value * share
        # A config may allow fewer positions than its trained length, and the context must fit.
        if key == _POSITIONS and value:
            return max(round(value * share), min(value, TRAINED_LENGTH))
        return round(value * share) if key == TRAINED and value else value

    return {key: scaled(key, value) for key, value in settings.items()}


def _at_most(value: Any, most: int, alignment: int = _ALIGNMENT) -> Any:
    if _is_list(value):
        return [_at_most(each, most, alignment) for each in value]
    return min(value, most + value % alignment)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)
