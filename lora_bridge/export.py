"""Turns a stored LoRA, with its vectors and its table, back into what PEFT loads."""

from collections.abc import Mapping
from itertools import groupby

import torch
from torch.nn.functional import pad

from adapter_commons.errors import AdapterError
from adapter_commons.identity.checkpoint import Checkpoint, bare
from adapter_commons.identity.peft_files import PeftFiles
from lora_bridge.factors import (
    EMBEDDING,
    HEAD,
    Factors,
    canonical_factors,
    factor_keys,
    last_name,
    unit_scale_config,
)
from lora_bridge.lora.towers import whole_in
from lora_bridge.lora.vectors import ModuleVectors, Role, vectors_in
from lora_bridge.table.table import Rows, Table

_START, _INVOCATION = "base_model.model.", "alora_invocation_tokens"


def export_lora(stored: PeftFiles, into: PeftFiles, base: Checkpoint) -> None:
    _put_layers(stored, into, base)
    _put_whole(whole_in(stored.tensors), into, base)


def _put_layers(stored: PeftFiles, into: PeftFiles, base: Checkpoint) -> None:
    factors, vectors = canonical_factors(stored.tensors), vectors_in(stored.tensors)
    _put_norms(vectors, into, base)
    roles = {role for _, role in vectors}
    if (stored.trained_as == "IA3" and roles) or Role.INPUT_SCALE in roles:
        return _put_ia3(factors, vectors, into)
    _put_factors(factors, into, base)
    if invocation := stored.config.get(_INVOCATION):
        into.config[_INVOCATION] = invocation
    if Role.SCALE in roles:
        into.config["use_dora"] = True
        for module, lora in factors.items():
            lengths = base.weight(module).addmm(lora.b, lora.a).norm(dim=1)
            scale = vectors.get((module, Role.SCALE), 1)
            into.tensors[f"{_START}{module}.lora_magnitude_vector"] = lengths * scale
    return _put_biases(factors, vectors, into, base)


def export_table(table: Table, into: PeftFiles, base: Checkpoint) -> None:
    """PEFT adapts no module that it replaces, so a LoRA on that end is merged into it."""
    for name, rows in ((EMBEDDING, table.embedding), (HEAD, table.head)):
        shift = table.shift if name == HEAD else None
        if rows or table.vocabulary or shift is not None:
            _put_end(name, rows, table.vocabulary, shift, into, base)
    _ensure_a_target(into, base)


def without_head(into: PeftFiles, base: Checkpoint) -> None:
    """Removes all that is meant for `lm_head`, which a classifier's model does not have."""
    for module in _named(HEAD, base):
        _take_factors(module, into)
        into.tensors = {k: v for k, v in into.tensors.items() if f".{module}." not in k}
        whole = into.config.get("modules_to_save", ())
        into.config["modules_to_save"] = [name for name in whole if name != module]


def _put_factors(factors: Mapping[str, Factors], into: PeftFiles, base: Checkpoint) -> None:
    names = {module: f"{module}.weight" if base.is_router(module) else module for module in factors}
    parameters = [name for m, name in names.items() if name != m or m in base.experts]
    into.config |= unit_scale_config({names[module]: factors[module].rank for module in factors})
    if parameters:
        modules = [name for name in names.values() if name not in parameters]
        into.config |= {"target_modules": modules, "target_parameters": parameters}
    plain = {module: each for module, each in factors.items() if module not in base.experts}
    experts = (name for name in base.experts if name in factors)
    # PEFT wraps a layer once for each targeted parameter, so the first lies innermost.
    for layer, own in groupby(experts, lambda name: name.rpartition(".")[0]):
        for depth, name in enumerate(reversed(list(own))):
            a, b = factors[name].a.flatten(0, 1), factors[name].b.permute(1, 2, 0).flatten(1)
            plain[layer + ".base_layer" * depth] = Factors(a, b)
    for module, each in plain.items():
        into.tensors |= each.keyed(module)


def _put_norms(vectors: ModuleVectors, into: PeftFiles, base: Checkpoint) -> None:
    for module in sorted({module for module, _ in vectors} - base.modules.keys()):
        own = {"weight": vectors.pop((module, Role.WEIGHT), base.weight(module))}
        if f"{module}.bias" in base.parameters:
            own["bias"] = base.weight(module, "bias") + vectors.pop((module, Role.SHIFT), 0)
        into.save_whole(module, own)


def _put_whole(whole: dict[str, torch.Tensor], into: PeftFiles, base: Checkpoint) -> None:
    """PEFT saves a module with all that lies within it. Only a bias is trained alone."""
    owners = {name.rpartition(".")[0] for name in whole if not name.endswith(".bias")}
    for owner in sorted(owners):
        if not any(owner.startswith(f"{other}.") for other in owners):
            own = {
                name.removeprefix(f"{owner}."): whole.pop(name)
                if name in whole
                else base.weight(*name.rsplit(".", 1))
                for name in base.parameters
                if name.startswith(f"{owner}.")
            }
            into.save_whole(owner, own)
    for name, bias in whole.items():
        module = name.removesuffix(".bias")
        inner = ".base_layer" if module in into.config["target_modules"] else ""
        into.tensors[f"{_START}{module}{inner}.bias"] = bias
        into.config |= {"bias": "all"} if into.config["peft_type"] == "LORA" else {}


def _put_ia3(factors: Mapping[str, Factors], vectors: ModuleVectors, into: PeftFiles) -> None:
    """PEFT scales the bias with the output, so the shifts that stand for this are left out."""
    rows = {m: v[None] for (m, role), v in vectors.items() if role is Role.INPUT_SCALE}
    columns = {m: v[:, None] for (m, role), v in vectors.items() if role is Role.SCALE}
    shifted = {module for module, role in vectors if role is Role.SHIFT}
    if (
        rows.keys() & columns
        or shifted - columns.keys()
        or any(f.b.any() for f in factors.values())
    ):
        raise _no_form("it mixes IA3 with other changes")
    targets = {"target_modules": sorted(rows | columns), "feedforward_modules": sorted(rows)}
    into.config |= {"peft_type": "IA3", **targets}
    into.tensors |= {f"{_START}{module}.ia3_l": v for module, v in (rows | columns).items()}


def _put_biases(
    factors: Mapping[str, Factors], vectors: ModuleVectors, into: PeftFiles, base: Checkpoint
) -> None:
    shifts = {module: v for (module, role), v in vectors.items() if role is Role.SHIFT}
    # A layer's own bias would act before an invocation too.
    if all(f"{m}.bias" in base.parameters and _INVOCATION not in into.config for m in shifts):
        for module, shift in shifts.items():
            into.config["bias"] = "lora_only"
            into.tensors[f"{_START}{module}.base_layer.bias"] = base.weight(module, "bias") + shift
        return
    if into.config.get("use_dora") or "target_parameters" in into.config:
        raise _no_form("it has both lora_bias and DoRA or experts")
    into.config["lora_bias"] = True
    for module, lora in factors.items():
        if last_name(module) == EMBEDDING:
            _put_end(EMBEDDING, None, 0, None, into, base)
        else:
            shift = shifts.get(module, torch.zeros(len(lora.b)))
            into.tensors[f"{_START}{module}.lora_B.bias"] = shift


def _put_end(
    name: str,
    rows: Rows | None,
    size: int,
    shift: torch.Tensor | None,
    into: PeftFiles,
    base: Checkpoint,
) -> None:
    def resized(tensor: torch.Tensor) -> torch.Tensor:
        return pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, size and size - len(tensor)))

    (module,) = _named(name, base)
    ids = rows.ids if rows else torch.arange(0)
    replaced = slice(None) if ids is None else ids
    matrix = rows.values.clone() if rows and rows.ids is None else resized(base.weight(module))
    if rows:
        matrix[replaced] = rows.values
    if lora := _take_factors(module, into):
        matrix += resized(lora.b @ lora.a if name == HEAD else lora.a.T @ lora.b.T)
    own = {"weight": matrix}
    if f"{module}.bias" in base.parameters:
        own["bias"] = resized(base.weight(module, "bias"))
        own["bias"][replaced] = 0
        own["bias"] += 0 if shift is None else shift
    elif shift is not None:
        raise _no_form(f"it gives {HEAD} a bias that the model's lacks")
    into.save_whole(module, own)


def _take_factors(module: str, into: PeftFiles) -> Factors | None:
    if module not in into.config.get("target_modules", ()):
        return None
    into.config["target_modules"].remove(module)
    into.tensors.pop(f"{_START}{module}.lora_B.bias", None)
    return Factors(*map(into.tensors.pop, factor_keys(module)))


def _ensure_a_target(into: PeftFiles, base: Checkpoint) -> None:
    """PEFT needs at least one target, so an adapter without any gets factors of zeros."""
    if not (into.config.get("target_modules") or into.config.get("target_parameters")):
        inner = (m for m in base.modules if m.split(".")[-1] != "wpe" and not base.is_in_tower(m))
        module = next(m for m in inner if last_name(m) not in (EMBEDDING, HEAD))
        shape = base.modules[module]
        idle = Factors(torch.zeros(1, shape.inputs), torch.zeros(shape.outputs, 1))
        _put_factors({module: idle}, into, base)


def _named(name: str, base: Checkpoint) -> list[str]:
    return [module for module in base.modules if bare(module) == name]


def _no_form(cause: str) -> AdapterError:
    return AdapterError(f"{cause}, which PEFT has no form for; use the folder that it came from")
