"""Sorts what a LoRA has for the towers of a multimodal model.

Names such as `q_proj` and `all-linear` match a tower too. Training on text never reaches those
factors, so their B stays zero, and they are left out. What was trained of a vision tower or its
connector is kept: factors and vectors as for any layer, and parameters that were saved whole.
"""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import prod

import torch

from adapter_commons.errors import AdapterError, MisfitError, quote
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.checkpoint import Checkpoint, LinearShape
from adapter_commons.worker.holder import Tensors
from lora_bridge.config import MERGE_REMEDY, LoraConfig, UpdateConfig
from lora_bridge.factors import is_vision, plain_name
from lora_bridge.saved import is_copy

_START = "base_model.model."
# Files that were stored before catalog revision 011 have this tensor in place of the config's key.
# Their digest is their name, so no migration can rewrite them.
_FORMER_MARK = f"{_START}served_text_only"
# What PEFT adds to a module, as against the module's own parameters.
_ADDED = re.compile(r"\.(?:lora|hada|vera|ia3|served)_")
_WRAPPED = re.compile(r"\.(?:base_layer|modules_to_save(?:\.default)?)(?=\.)")
STORED_WITHOUT = (
    "it was stored without the tower that it has trained, so it is served for text alone; add it "
    "again from the folder that training saved"
)


@dataclass(frozen=True)
class Tower:
    # By the base model's names, the parameters that take the place of its own.
    whole: dict[str, torch.Tensor] = field(default_factory=dict)
    # If all of it is left out although it was trained, the warning that says why.
    left_out: str | None = None


def take_tower(tensors: dict[str, torch.Tensor], config: UpdateConfig, base: Checkpoint) -> Tower:
    """Removes the towers' tensors, except for what PEFT has added to a trained linear layer."""
    if tensors.pop(_FORMER_MARK, None) is not None or config.adapter_server_text_only:
        return Tower(left_out=STORED_WITHOUT)
    modules: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key in [key for key in tensors if base.is_in_tower(key)]:
        # A parameter of the module's own stands alone.
        modules[_ADDED.split(key)[0].removeprefix(_START)][key] = tensors.pop(key)
    trained = {name: own for name, own in modules.items() if not _is_idle(name, own, base)}
    try:
        whole, added = _sorted(trained, config, base)
    except MisfitError:
        raise
    except AdapterError as obstacle:
        return Tower(left_out=f"it is served for text alone, since {obstacle}")
    for name in config.modules_to_save or ():
        own = [each for each in base.parameters if f".{name}." in f".{each}"]
        is_saved = any(f".{plain_name(name)}." in f".{plain_name(each)}" for each in modules)
        if own and all(map(is_vision, own)) and not is_saved:
            raise AdapterError(f"it lacks the weights of {quote(name)}; save it again with PEFT")
    tensors |= added
    return Tower(whole)


def _is_idle(module: str, own: Tensors, base: Checkpoint) -> bool:
    def is_idle(key: str) -> bool:
        name = key.partition(".lora_")[2]
        if name.startswith("magnitude_vector"):
            return _has_own_lengths(own[key], module, base)
        if key.endswith(".ia3_l"):
            return bool((own[key] == 1).all())
        if not name:
            return key.endswith(".bias") and _is_own_bias(own[key], module, base)
        # PEFT starts a table's A at zero, and any other layer's B.
        zero = own.get(key.replace(".lora_A.", ".lora_B.").replace("embedding_B", "embedding_A"))
        return zero is not None and not zero.any()

    return ".original_module." in module or all(map(is_idle, own))


def _is_own_bias(bias: torch.Tensor, name: str, base: Checkpoint) -> bool:
    """With `bias="all"`, PEFT saves every bias, whether training has reached it or not."""
    name = plain_name(_WRAPPED.sub("", name))
    with suppress(AdapterError, StopIteration):
        found = next(each for each in base.parameters if plain_name(each) == name)
        return is_copy(bias, base.weight(found.removesuffix(".bias"), "bias"))
    return False


def _has_own_lengths(magnitude: torch.Tensor, module: str, base: Checkpoint) -> bool:
    """DoRA starts with the lengths of the weight's rows, in the precision of the training."""
    name = plain_name(module)
    with suppress(AdapterError, StopIteration):
        lengths = base.weight(next(m for m in base.modules if plain_name(m) == name)).norm(dim=1)
        is_close = lengths.shape == magnitude.shape and lengths.allclose(magnitude, rtol=1e-5)
        return is_close or is_copy(magnitude, lengths)
    return False


def _sorted(
    trained: dict[str, dict[str, torch.Tensor]], config: UpdateConfig, base: Checkpoint
) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The whole parameters, and what was added to linear layers."""
    if trained and config.alora_invocation_tokens:
        raise AdapterError("an activated LoRA has no start within an image; leave its tower out")
    names = {plain_name(name): name for name in base.parameters} if trained else {}
    whole: dict[str, torch.Tensor] = {}
    added: dict[str, torch.Tensor] = {}
    for module, own in trained.items():
        if not is_vision(module):
            raise AdapterError(
                f"it has trained {quote(module)}, which is in no vision tower; {MERGE_REMEDY}"
            )
        plain = plain_name(saved := _WRAPPED.sub("", module))
        if not _ADDED.search(key := next(iter(own))):
            if plain in names:
                whole[names[plain]] = own[key]
            # A buffer is saved with its module, and is never trained.
            elif not base.has_place_for(saved):
                raise _misfit(module)
        elif not (weight := names.get(f"{plain}.weight")):
            raise _misfit(module)
        elif weight.removesuffix(".weight") in base.modules and not _is_embedding(own):
            added |= own
        else:
            whole[weight] = _merged(module, own, weight, config, base)
    for name, values in whole.items():
        if values.shape != base.parameters[name]:
            raise _misfit(name)
    return whole, added


def _is_embedding(own: Tensors) -> bool:
    return any(".lora_embedding_" in key for key in own)


def _merged(
    module: str, own: Tensors, weight: str, config: UpdateConfig, base: Checkpoint
) -> torch.Tensor:
    """The weight of a convolution, or of a table of positions, with its LoRA added."""
    is_plain = isinstance(config, LoraConfig) and config.init_lora_weights not in ("pissa", "olora")
    if not (is_plain and len(own) == 2):
        raise AdapterError(
            f"only a plain LoRA is applied to {quote(module)}, which is no linear layer; name that "
            f"in exclude_modules, or {MERGE_REMEDY}"
        )
    if not (config.targets(module) or config.targets(weight.removesuffix(".weight"))):
        raise AdapterError(
            f"its config does not target {quote(module)}, so PEFT would ignore those tensors; "
            "use the config and the weights of one training run"
        )
    assert isinstance(config, LoraConfig)
    (a, b), shape = (own[key] for key in sorted(own)), base.parameters[weight]
    rows, columns = shape[::-1] if _is_embedding(own) else (shape[0], prod(shape[1:]))
    rank = config.rank(module)
    if (a.numel(), b.numel()) != (rank * columns, rows * rank):
        raise _misfit(module)
    update = b.reshape(rows, rank) @ a.reshape(rank, columns) * config.scale(module)
    update = update.T if _is_embedding(own) else update.view(shape)
    return base.weight(weight.removesuffix(".weight")) + update


def _misfit(name: str) -> MisfitError:
    return MisfitError(
        f"the base model's tower has no {quote(name)} of that shape; serve it on the model that "
        "it was trained for"
    )


def keyed_whole(whole: Tensors) -> dict[str, torch.Tensor]:
    return {_START + name: values.contiguous() for name, values in whole.items()}


def whole_in(tensors: Tensors) -> dict[str, torch.Tensor]:
    """The parameters of the vision tower that a stored LoRA replaces."""
    own = (key for key in tensors if is_vision(key) and not _ADDED.search(key))
    return {key.removeprefix(_START): tensors[key] for key in own}


def as_matrix(shape: tuple[int, ...]) -> LinearShape:
    """How the shape of a whole parameter is compared with the engine's."""
    return LinearShape(prod(shape[:1]), prod(shape[1:]))


def for_text_only(lora: CanonicalAdapter, warning: str = STORED_WITHOUT) -> CanonicalAdapter:
    """The key in its config gives it another digest than the same LoRA without a tower has."""
    config = {**lora.config, "adapter_server_text_only": True}
    return replace(lora, config=config, is_text_only=True).with_warnings(warning)
