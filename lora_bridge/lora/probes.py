"""The LoRAs that the self-check makes up."""

import torch
from torch.nn.functional import one_hot

from adapter_commons.kind import Claim, Probe
from adapter_commons.worker.holder import Site, Tensors
from lora_bridge.factors import EMBEDDING, HEAD, Factors, canonical_factors
from lora_bridge.lora.vectors import Role, keyed


def _on_linear_layers(site: Site, *_: list[int]) -> Tensors:
    """For an input of ones, each layer gets a constant of its own added to all its outputs."""
    tensors: dict[str, torch.Tensor] = {}
    for at, (module, shape) in enumerate(site.linear_layers.items()):
        a = torch.full((1, shape.inputs), 1 / shape.inputs)
        tensors |= Factors(a, torch.full((shape.outputs, 1), 1.0 + at % 3)).keyed(module)
    return tensors


def _with_shifts(site: Site, *_: list[int]) -> Tensors:
    """As above, but half of the constant comes as a shift."""
    factors = canonical_factors(tensors := _on_linear_layers(site))
    shifts = {(module, Role.SHIFT): each.b[:, 0].clone() for module, each in factors.items()}
    return {**tensors, **keyed(shifts)} if site.takes_scales else {}


def _with_scales(site: Site, *_: list[int]) -> Tensors:
    """Its factors change nothing."""
    tensors = {key: torch.zeros_like(factor) for key, factor in _on_linear_layers(site).items()}
    widths = {(module, Role.SCALE): shape.outputs for module, shape in site.linear_layers.items()}
    widths |= {(module, Role.WEIGHT): width for module, width in [*site.norms.items()][:1]}
    vectors = {key: torch.linspace(0.25, 2, width) for key, width in widths.items()}
    return tensors | keyed(vectors) if site.takes_scales else {}


def _on_experts(site: Site, *_: list[int]) -> Tensors:
    noise = torch.Generator().manual_seed(0)
    tensors: dict[str, torch.Tensor] = {}
    for module, shape in site.expert_layers.items():
        a = torch.randn(shape.experts, 1, shape.inputs, generator=noise) / shape.inputs**0.5
        b = torch.randn(shape.experts, shape.outputs, 1, generator=noise)
        tensors |= Factors(a, b).keyed(module)
    return tensors


def _on_embedding(site: Site, tokens: list[int], aliases: list[int]) -> Tensors:
    if site.embedding_scale is None:
        return {}
    change = (site.embed(tokens).float() - site.embed(aliases)).cpu() / site.embedding_scale
    picks = one_hot(torch.tensor(aliases), site.vocabulary).float()
    return Factors(picks, change.T).keyed(EMBEDDING)


def _on_head(site: Site, *_: list[int]) -> Tensors:
    noise = torch.Generator().manual_seed(0)
    a = torch.randn(1, site.width, generator=noise) / site.width**0.5
    b = 2 * torch.randn(site.vocabulary, 1, generator=noise)
    return Factors(a, b).keyed(HEAD) if site.adapts_head else {}


PROBES = (
    Probe("a LoRA", Claim.CHANGES_ANSWER, _on_linear_layers),
    Probe("an activated LoRA", Claim.WAITS, _on_linear_layers),
    Probe("a LoRA with biases", Claim.CHANGES_ANSWER, _with_shifts),
    Probe("a scaled LoRA", Claim.CHANGES_ANSWER, _with_scales),
    Probe("a LoRA on experts", Claim.CHANGES_ANSWER, _on_experts),
    Probe("a LoRA on the embedding", Claim.RENAMES_TOKENS, _on_embedding),
    Probe("a LoRA on the head", Claim.CHANGES_ANSWER, _on_head),
)
