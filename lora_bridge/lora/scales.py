"""Turns DoRA, IA3, and saved biases and norms into the vectors of a scaled LoRA."""

from collections.abc import Iterator, Mapping

import torch

from adapter_commons.errors import AdapterError, MisfitError, Reasons, quote, quote_some
from adapter_commons.identity.base_model import BaseModel
from lora_bridge.config import MERGE_REMEDY, LoraConfig, UpdateConfig
from lora_bridge.factors import EMBEDDING, HEAD, USUAL_PARTS, Factors, is_vision, last_name
from lora_bridge.lora.activation import saved_from_the_start
from lora_bridge.lora.vectors import NORM_MODELS, NORMS, SCALED_INPUTS, ModuleVectors, Role
from lora_bridge.saved import SavedTensors, is_copy
from lora_bridge.table.ends import Ends

_FUSED = {part for parts in USUAL_PARTS.values() for part in parts}
# A module as it was saved, and one of its vectors. Shifts of one module add up.
_Found = Iterator[tuple[str, Role, torch.Tensor]]


def check_saved_modules(saved: SavedTensors, config: UpdateConfig, base: BaseModel) -> None:
    """PEFT passes over a name in `modules_to_save` that the model lacks."""
    if not (names := config.modules_to_save):
        return
    paths = [
        name.split(".")
        for name in (*saved.base.parameters, *(f"{m}.x" for m in saved.modules_with()))
    ]
    modules = {".".join(path[:end]) for path in paths for end in range(1, len(path))}
    found = {name: {m for m in modules if f".{m}".endswith(f".{name}")} for name in names}
    if absent := [name for name in names if not found[name]]:
        saved.warnings.append(
            f"its modules_to_save names {quote_some(absent)}, which the model lacks"
        )
    wanted = {saved.target(module) for each in found.values() for module in each}
    wanted = {m for m in wanted if last_name(m) not in (EMBEDDING, HEAD)}
    wanted = {module for module in wanted if not saved.base.is_in_tower(module)}
    if others := [module for module in wanted if not _is_norm(module, base)]:
        raise AdapterError(
            f"it replaces {quote_some(others)} whole (modules_to_save), which is served only for "
            f"{EMBEDDING}, {HEAD} and the norms between the layers of {', '.join(NORM_MODELS)}; "
            f"train the others with LoRA, or {MERGE_REMEDY}"
        )
    if missing := wanted - set(map(saved.target, saved.modules_with("weight"))):
        raise AdapterError(
            f"it lacks the weights of {quote_some(missing)}; save it again with PEFT"
        )


def take_vectors(
    saved: SavedTensors,
    config: UpdateConfig,
    base: BaseModel,
    factors: Mapping[str, Factors],
    ends: Ends,
) -> ModuleVectors:
    """The vectors and `factors` both go by the base model's names for their modules."""
    vectors: ModuleVectors = {}
    reasons = Reasons()
    sources = (
        _dora(saved, config, factors),
        _ia3(saved, config),
        _lora_biases(saved, config, ends),
        _parameters(saved, config, base),
        _stored(saved),
    )
    for source in sources:
        with reasons.gathering():
            for module, role, values in source:
                key = (saved.target(module), role)
                _check_place(*key, values, base)
                vectors[key] = vectors[key] + values if key in vectors else values
                base.check_finite(module, vectors[key])
    reasons.raise_any()
    return vectors


def _dora(saved: SavedTensors, config: UpdateConfig, factors: Mapping[str, Factors]) -> _Found:
    """Each row of the merged weight gets its saved length."""
    names = {saved.target(module): module for module in saved.modules_with()}
    for target, lora in factors.items() if config.use_dora else ():
        magnitude = saved.take(names.get(target, target), "lora_magnitude_vector", len(lora.b))
        saved.shape(target)
        lengths = saved.base.weight(target).addmm(lora.b, lora.a).norm(dim=1)
        yield target, Role.SCALE, magnitude / lengths


def _ia3(saved: SavedTensors, config: UpdateConfig) -> _Found:
    """A row scales a layer's input, and a column its output with the bias."""
    for module in saved.modules_with("ia3_l") if config.peft_type == "IA3" else ():
        check_targeted(saved, config, module)
        shape, target = saved.shape(module), saved.target(module)
        if last_name(target) == HEAD:
            raise AdapterError(
                f"it has IA3 on {HEAD}; train it without that module, or {MERGE_REMEDY}"
            )
        if saved.peek(module, "ia3_l").shape[:1] == (1,):
            yield module, Role.INPUT_SCALE, saved.take(module, "ia3_l", 1, shape.inputs)[0]
            continue
        yield module, Role.SCALE, (scale := saved.take(module, "ia3_l", shape.outputs, 1)[:, 0])
        if f"{target}.bias" in saved.base.parameters:
            yield module, Role.SHIFT, saved.base.weight(target, "bias") * (scale - 1)


def _lora_biases(saved: SavedTensors, config: UpdateConfig, ends: Ends) -> _Found:
    if config.lora_bias and isinstance(config, LoraConfig):
        for module in saved.modules_with("lora_B.bias"):
            size = ends.size if module == ends.head.module else saved.shape(module).outputs
            shift = saved.take(module, "lora_B.bias", size) * config.scale(module)
            if module == ends.head.module:
                ends.add_to_bias(shift)
            else:
                yield module, Role.SHIFT, shift


def _parameters(saved: SavedTensors, config: UpdateConfig, base: BaseModel) -> _Found:
    """PEFT loads every weight and bias that it finds. Unchanged, they have no effect."""
    for name, role in (("weight", Role.WEIGHT), ("bias", Role.SHIFT)):
        for module in saved.modules_with(name):
            target = saved.target(module)
            if shape := saved.base.parameters.get(f"{target}.{name}"):
                if saved.peek(module, name).shape != shape:
                    raise _misfit(f"{module}.{name}")
                saved.take_if_there(module, f"original_module.{name}", *shape)
                own, original = saved.take(module, name, *shape), saved.base.weight(target, name)
                if not is_copy(own, original):
                    if config.alora_invocation_tokens:
                        raise saved_from_the_start(module)
                    yield module, role, own if role is Role.WEIGHT else own - original


def _stored(saved: SavedTensors) -> _Found:
    for role in Role:
        yield from ((m, role, saved.take(m, role, None)) for m in saved.modules_with(role))


def check_targeted(saved: SavedTensors, config: UpdateConfig, module: str) -> None:
    target = saved.target(module)
    tied = config.ensure_weight_tying and target in saved.base.tied
    if not (tied or config.targets(module) or config.targets(target)):
        raise AdapterError(
            f"its config does not target {quote(module)}, so PEFT would ignore those tensors; "
            "use the config and the weights of one training run"
        )


def _check_place(module: str, role: Role, values: torch.Tensor, base: BaseModel) -> None:
    shape, name = base.checkpoint.modules.get(module), last_name(module)
    if shape and role is not Role.WEIGHT and name not in (EMBEDDING, HEAD):
        is_alone = name in SCALED_INPUTS or (is_vision(module) and name not in _FUSED)
        if role is Role.INPUT_SCALE and not is_alone:
            raise AdapterError(
                f"it scales the input of {quote(module)}, which vLLM shares with other layers; "
                f"train it with only {SCALED_INPUTS[0]} in feedforward_modules, or {MERGE_REMEDY}"
            )
        fits = values.shape == (shape.inputs if role is Role.INPUT_SCALE else shape.outputs,)
    elif _is_norm(module, base) and role in (Role.WEIGHT, Role.SHIFT):
        parameter = "bias" if role is Role.SHIFT else "weight"
        fits = values.shape == base.checkpoint.parameters.get(f"{module}.{parameter}")
    else:
        raise AdapterError(
            f"its copy of {quote(module)} differs from the base model's, and cannot be applied; "
            f"check that it was trained on this model, or {MERGE_REMEDY}"
        )
    if not fits:
        raise _misfit(module)


def _misfit(name: str) -> MisfitError:
    return MisfitError(
        f"its {quote(name)} has another shape than the base model's; serve it on the model that it "
        "was trained for"
    )


def _is_norm(module: str, base: BaseModel) -> bool:
    return base.model_type in NORM_MODELS and last_name(module) in NORMS
