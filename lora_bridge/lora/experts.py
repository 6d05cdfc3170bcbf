"""Reads a LoRA on the experts of a mixture, in whichever layout it was saved.

All become factors of the parameters that Transformers 5 has, `gate_up_proj` and `down_proj`, with
the expert as their first dimension.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch.nn.functional import pad

from adapter_commons.errors import AdapterError, MisfitError, quote
from adapter_commons.identity.checkpoint import LinearShape
from lora_bridge.config import MERGE_REMEDY, LoraConfig
from lora_bridge.factors import Factors, Term
from lora_bridge.fit import check_largest_rank
from lora_bridge.saved import SavedTensors

GATE_UP, UP, DOWN = "gate_up_proj", "up_proj", "down_proj"
_GATE = "gate_proj"
_PROJECTIONS = {"w1": _GATE, "w2": DOWN, "w3": UP}
_MODULE = re.compile(
    r"(?P<layer>.+\.experts)(?:(?:\.base_layer)?|(?:\.(?P<expert>\d{1,4}))?\.(?P<name>\w+))"
)
_A, _B = "lora_A.weight", "lora_B.weight"
# From this release on, PEFT's A factor is known to be on an expert's inputs.
_SETTLED_PEFT = (0, 20)


def experts(saved: SavedTensors, config: LoraConfig) -> Iterator[Term]:
    """Takes all factors of experts."""
    layers: dict[str, list[re.Match[str]]] = defaultdict(list)
    for match in filter(None, map(_MODULE.fullmatch, saved.modules_with(_A, _B))):
        layers[match["layer"]].append(match)
    if layers and (config.use_dora or config.lora_bias):
        raise AdapterError(
            f"it has DoRA or lora_bias on experts; train it without those, or {MERGE_REMEDY}"
        )
    for layer, found in layers.items():
        target = saved.target(layer)
        if not any(name.startswith(f"{target}.") for name in saved.base.experts):
            # Transformers 5 has renamed Mixtral's block.
            target = saved.target(layer.replace(".block_sparse_moe.", ".mlp."))
        shapes = {
            name.removeprefix(f"{target}."): shape
            for name, shape in saved.base.experts.items()
            if name.startswith(f"{target}.")
        }
        if not any(match["name"] for match in found):
            parts = _as_parameters(saved, config, layer, shapes, len(found))
        else:
            parts = _joined(saved, _as_modules(saved, config, found, shapes), shapes)
        yield from ((f"{target}.{name}", factors) for name, factors in parts.items())


def _as_parameters(
    saved: SavedTensors,
    config: LoraConfig,
    layer: str,
    shapes: Mapping[str, LinearShape],
    count: int,
) -> dict[str, Factors]:
    """PEFT wraps the layer once for each targeted parameter, so the first lies innermost."""
    if not shapes:
        raise _misfit(layer)
    names = [name for name in shapes if config.targets_parameter(f"{layer}.{name}")]
    if len(names) != count:
        raise AdapterError(
            f"its target_parameters name {len(names)} parameters of {quote(layer)}, but it has "
            f"factors for {count}; use the config and the weights of one training run"
        )
    parts = {}
    for depth, name in enumerate(reversed(names)):
        module, key, shape = layer + ".base_layer" * depth, f"{layer}.{name}", shapes[name]
        rank = config.rank(key)
        a = saved.take(module, _A, rank * shape.experts, None)
        b = saved.take(module, _B, None, rank * shape.experts)
        _check_direction(Factors(a, b), shape, saved, config)
        a, b = a.view(shape.experts, rank, -1), b.view(-1, rank, shape.experts).permute(2, 0, 1)
        parts[name] = Factors(a, b).times(config.scale(key))
    return parts


def _check_direction(
    factors: Factors, shape: LinearShape, saved: SavedTensors, config: LoraConfig
) -> None:
    """An older PEFT had inputs and outputs swapped, which a square matrix does not show."""
    release = tuple(map(int, re.findall(r"\d{1,4}", config.peft_version or "")[:2]))
    is_sure = shape.inputs == shape.outputs and (release >= _SETTLED_PEFT or _interleaves(saved))
    if factors.shape == LinearShape(shape.inputs, shape.outputs) and not is_sure:
        raise AdapterError(
            "it was saved by an older PEFT, which swapped the inputs and outputs of experts; with "
            f"that release, {MERGE_REMEDY}, or train it again with a newer one"
        )


def _as_modules(
    saved: SavedTensors,
    config: LoraConfig,
    found: list[re.Match[str]],
    shapes: Mapping[str, LinearShape],
) -> dict[str, Factors]:
    """By projection. Each expert has factors of its own, or all are stacked in one pair."""
    by_name: dict[str, dict[int, Factors]] = defaultdict(dict)
    parts = {}
    widest = max((max(shape.inputs, shape.outputs) for shape in shapes.values()), default=0)
    for match in found:
        module, rank = match[0], config.rank(match[0])
        if not (match["name"] and config.targets(module)):
            raise AdapterError(
                f"its config does not target {quote(module)}, so PEFT would ignore those tensors; "
                "use the config and the weights of one training run"
            )
        check_largest_rank(rank)
        stack = () if match["expert"] else (None,)
        a = saved.take(module, _A, *stack, rank, None)
        factors = Factors(a, saved.take(module, _B, *stack, None, rank)).times(config.scale(module))
        # This is checked now, since `_stacked` allocates that much for every expert.
        if shapes and max(factors.shape.inputs, factors.shape.outputs) > widest:
            raise _misfit(module)
        name = _PROJECTIONS.get(match["name"], match["name"])
        if match["expert"]:
            by_name[name][int(match["expert"])] = factors
        else:
            parts[name] = factors
    stacks = {len(factor) for each in parts.values() for factor in (each.a, each.b)}
    count = max([*stacks, *map(len, by_name.values())])
    count = next((shape.experts for shape in shapes.values()), count)
    is_beyond = any(max(each) >= count for each in by_name.values())
    if is_beyond or stacks - {1, count} or parts.keys() & by_name.keys():
        raise _misfit(found[0]["layer"])
    # Tinker saves a factor that all experts share only once.
    parts = {
        name: Factors(each.a.expand(count, -1, -1), each.b.expand(count, -1, -1))
        for name, each in parts.items()
    }
    return parts | {name: _stacked(each, count) for name, each in by_name.items()}


def _stacked(by_expert: Mapping[int, Factors], count: int) -> Factors:
    """An expert that has no factors, or a lower rank, gets zeros."""
    shape, *others = {factors.shape for factors in by_expert.values()}
    rank = max(factors.rank for factors in by_expert.values())
    if others:
        raise AdapterError("its experts' factors differ in shape; save it again with PEFT")
    a, b = torch.zeros(count, rank, shape.inputs), torch.zeros(count, shape.outputs, rank)
    for expert, factors in by_expert.items():
        a[expert, : factors.rank], b[expert, :, : factors.rank] = factors.a, factors.b
    return Factors(a, b)


def _joined(
    saved: SavedTensors, parts: dict[str, Factors], shapes: Mapping[str, LinearShape]
) -> dict[str, Factors]:
    """Gate and up become one pair whose ranks add up, as PEFT joins them."""
    given = {at: parts[name] for at, name in enumerate((_GATE, UP)) if name in parts}
    if UP in shapes or not given:
        return parts
    if len({half.shape for half in given.values()}) > 1 or GATE_UP in parts:
        raise AdapterError("its experts' factors differ in shape; save it again with PEFT")
    # [experts, gate and up, outputs, rank]
    b = torch.cat([pad(h.b[:, None], (0, 0, 0, 0, at, 1 - at)) for at, h in given.items()], dim=-1)
    b = (b.transpose(1, 2) if _interleaves(saved) else b).flatten(1, 2)
    both = Factors(torch.cat([half.a for half in given.values()], dim=1), b)
    return {name: each for name, each in parts.items() if name not in (_GATE, UP)} | {GATE_UP: both}


def _misfit(module: str) -> MisfitError:
    return MisfitError(
        f"its factors for {quote(module)} do not fit the base model's experts; serve it on the "
        "model that it was trained for"
    )


def _interleaves(saved: SavedTensors) -> bool:
    """In gpt-oss, gate and up take turns. No PEFT has swapped its inputs and outputs."""
    return getattr(saved.base.config, "model_type", None) == "gpt_oss"
