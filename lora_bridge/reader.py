"""Turns a saved LoRA into its canonical form, in which every tensor has a known job."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from adapter_commons.adapter import Kind
from adapter_commons.base_model import BaseModel
from adapter_commons.canonical import CanonicalAdapter
from adapter_commons.errors import AdapterError, quote, quote_some
from adapter_commons.peft_folder import PeftFolder
from lora_bridge.config import MERGE_REMEDY, LoraConfig

PEFT_TYPES = ("LORA",)
_FACTOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_[AB]\.weight")
_ON_EMBEDDINGS = re.compile(r"\.lora_embedding_[AB]$|\.lm_head\.lora_[AB]\.weight$")


@dataclass(frozen=True)
class LinearShape:
    outputs: int
    inputs: int


def factor_key(module: str, factor: str) -> str:
    return f"base_model.model.{module}.lora_{factor}.weight"


def read_lora(folder: PeftFolder, base: BaseModel) -> CanonicalAdapter:
    """Each module's scale is folded into its B, so that the canonical scale is 1."""
    config = folder.config(LoraConfig)
    config.check_plain()
    saved = folder.tensors()
    modules = _modules(saved)
    tensors = {}
    for module in modules:
        a, b = _factors(saved, module, config.rank(module))
        tensors[factor_key(module, "A")] = a.clone()
        tensors[factor_key(module, "B")] = b * config.scale(module)
    for key, tensor in tensors.items():
        base.check_finite(key, tensor)
    ranks = {module: config.rank(module) for module in modules}
    return CanonicalAdapter(
        kind=Kind.LORA,
        peft_type=config.peft_type,
        config=_unit_scale_config(ranks),
        tensors=tensors,
        rank=max(ranks.values()),
        warnings=base.mismatch_warnings(config.base_model_name_or_path),
    )


def module_shapes(tensors: Mapping[str, torch.Tensor]) -> dict[str, LinearShape]:
    """The weight that each module of a canonical LoRA was made for."""
    return {
        module: LinearShape(
            outputs=tensors[factor_key(module, "B")].shape[0],
            inputs=tensors[factor_key(module, "A")].shape[1],
        )
        for module in _modules(tensors)
    }


def _unit_scale_config(ranks: Mapping[str, int]) -> dict[str, object]:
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


def _modules(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    if embedding := [key for key in tensors if _ON_EMBEDDINGS.search(key)]:
        raise AdapterError(
            f"it adapts the embeddings or the output head ({quote_some(embedding)}); train it "
            f"without embed_tokens and lm_head, or {MERGE_REMEDY}"
        )
    matches = {key: _FACTOR.fullmatch(key) for key in tensors}
    if unknown := [key for key, match in matches.items() if match is None]:
        raise AdapterError(
            f"{quote_some(unknown)} are not LoRA factors as PEFT saves them "
            f"({factor_key('MODULE', 'A')}); {MERGE_REMEDY}"
        )
    if not tensors:
        raise AdapterError("it holds no tensors; save it again with all weights gathered")
    return sorted({match["module"] for match in matches.values() if match})


def _factors(
    tensors: Mapping[str, torch.Tensor], module: str, rank: int
) -> tuple[torch.Tensor, torch.Tensor]:
    a, b = tensors.get(factor_key(module, "A")), tensors.get(factor_key(module, "B"))
    if a is None or b is None:
        raise AdapterError(f"{quote(module)} lacks lora_A or lora_B; save it again with PEFT")
    if a.ndim != 2 or b.ndim != 2 or not a.shape[0] == b.shape[1] == rank:
        raise AdapterError(
            f"its config gives {quote(module)} rank {rank} but the factors have shapes "
            f"{list(a.shape)} and {list(b.shape)}; use the config and the weights of one "
            "training run"
        )
    return a, b
