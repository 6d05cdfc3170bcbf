"""The one form that every LoRA ends in: two factors for each module, with a scale of 1."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from adapter_commons.errors import AdapterError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.checkpoint import USUAL_NAMES, LinearShape, bare
from adapter_commons.sources.peft_layout import check_size
from lora_bridge.fit import check_largest_rank

EMBEDDING, HEAD = "embed_tokens", "lm_head"
# The layers that vLLM usually fuses, each with its parts.
USUAL_PARTS = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
}
# The modules that turn an image into embeddings: a tower, and its connector.
_VISION = ("visual", "vision_tower", "multi_modal_projector", "embed_vision")
_KEY = re.compile(r"base_model\.model\.(.+)\.lora_(?:A\.weight|embedding_A)")


@dataclass(frozen=True)
class Factors:
    """Adds `b @ a` to a weight. a: `[rank, inputs]`; b: `[outputs, rank]`.

    On a layer of experts, both have one more dimension in front, for the expert.
    """

    a: torch.Tensor
    b: torch.Tensor

    @property
    def shape(self) -> LinearShape:
        return LinearShape(self.b.shape[-2], self.a.shape[-1], *self.a.shape[:-2])

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    def times(self, scale: float) -> "Factors":
        return Factors(self.a, self.b * scale)

    def keyed(self, module: str) -> dict[str, torch.Tensor]:
        """Both factors, under the keys that PEFT saves them with."""
        return dict(zip(factor_keys(module), (self.a, self.b), strict=True))


# A module, and a term of the sum that is added to its weight.
Term = tuple[str, Factors]


def last_name(module: str) -> str:
    """The last part of a module's name, spelt as most models spell it."""
    name = module.rpartition(".")[2]
    return USUAL_NAMES.get(name, name)


def plain_name(name: str) -> str:
    """As `bare`, and without the module that Transformers 4 and vLLM have around a tower."""
    return bare(name).replace(".vision_model.", ".")


def is_vision(name: str) -> bool:
    """Whether a module or a tensor belongs to a vision tower or its connector."""
    return bare(name).partition(".")[0] in _VISION


def factor_names(module: str) -> tuple[str, str]:
    """What PEFT calls A and B within `module`."""
    if last_name(module) == EMBEDDING:
        return "lora_embedding_A", "lora_embedding_B"
    return "lora_A.weight", "lora_B.weight"


def factor_keys(module: str) -> list[str]:
    return [f"base_model.model.{module}.{name}" for name in factor_names(module)]


def canonical_factors(tensors: Mapping[str, torch.Tensor]) -> dict[str, Factors]:
    modules = [match[1] for match in map(_KEY.fullmatch, tensors) if match]
    return {module: Factors(*(tensors[key] for key in factor_keys(module))) for module in modules}


def is_linear_only(tensors: Mapping[str, torch.Tensor]) -> bool:
    """Whether a stored LoRA has nothing but factors of the language model's inner linear layers."""
    found = canonical_factors(tensors).items()
    plain = [m for m, each in found if last_name(m) not in (EMBEDDING, HEAD) and each.a.ndim == 2]
    return len(tensors) == 2 * len(plain) and not any(map(is_vision, plain))


def summed(terms: Iterable[Term], max_bytes: int) -> dict[str, Factors]:
    """Terms of one module are laid side by side, so the sum is exact and their ranks add up."""
    by_module: dict[str, list[Factors]] = {}
    size = 0
    # The terms are checked as they come, since a conversion can be far larger than its source.
    for module, factors in terms:
        earlier = by_module.setdefault(module, [])
        if earlier and earlier[0].shape != factors.shape:
            raise AdapterError("its tensors disagree on a module's shape; save it again with PEFT")
        earlier.append(factors)
        check_largest_rank(sum(each.rank for each in earlier))
        size += factors.a.nbytes + factors.b.nbytes
        check_size("its form as a 16-bit LoRA", size // 2, max_bytes)
    found = {}
    for module in list(by_module):
        parts = by_module.pop(module)
        a, b = torch.cat([p.a for p in parts], dim=-2), torch.cat([p.b for p in parts], dim=-1)
        found[module] = Factors(a.contiguous(), b.contiguous())
    return found


def as_lora(factors: Mapping[str, Factors], peft_type: str, base: BaseModel) -> CanonicalAdapter:
    tensors: dict[str, torch.Tensor] = {}
    ranks = {module: factors[module].rank for module in sorted(factors)}
    for module in ranks:
        tensors |= factors[module].keyed(module)
    for key, tensor in tensors.items():
        base.check_finite(key, tensor)
    config = unit_scale_config(ranks)
    on_experts = max((each.rank for each in factors.values() if each.shape.experts), default=0)
    return CanonicalAdapter(
        Kind.LORA,
        peft_type,
        config,
        tensors,
        rank=max(ranks.values()),
        expert_rank=on_experts,
        has_tower=any(map(is_vision, factors)),
    )


def unit_scale_config(ranks: Mapping[str, int]) -> dict[str, object]:
    """Alpha equals rank everywhere. One pattern per rank, since readers try each on each module."""
    *lower, highest = sorted(set(ranks.values()))
    pattern = {
        "|".join(f"^{re.escape(module)}" for module in ranks if ranks[module] == rank): rank
        for rank in lower
    }
    return {
        "peft_type": "LORA",
        "target_modules": list(ranks),
        "r": highest,
        "lora_alpha": highest,
        "rank_pattern": pattern,
        "alpha_pattern": pattern,
    }
