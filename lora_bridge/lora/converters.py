"""Exact conversions to plain LoRA. Each takes its tensors, and yields terms `B A` by module."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from adapter_commons.errors import AdapterError, MisfitError, quote
from lora_bridge.config import (
    MERGE_REMEDY,
    AdaloraConfig,
    LohaConfig,
    LoraConfig,
    TokensConfig,
    UpdateConfig,
    VeraConfig,
)
from lora_bridge.factors import EMBEDDING, HEAD, Factors, Term, factor_names, last_name
from lora_bridge.fit import check_largest_rank
from lora_bridge.lora.experts import experts
from lora_bridge.saved import SavedTensors
from lora_bridge.table.ends import TOKEN_ROWS, trained_tokens

_LORA_FACTORS = (*factor_names(EMBEDDING), *factor_names(HEAD))


def lora(saved: SavedTensors, config: LoraConfig) -> Iterator[Term]:
    yield from experts(saved, config)
    ends = {}
    for module in saved.modules_with(*_LORA_FACTORS):
        if last_name(module) != EMBEDDING and saved.holds(module, "lora_embedding_"):
            raise AdapterError(
                f"it adapts {quote(module)}, but of all embeddings only the tokens' takes a LoRA; "
                f"train it without that module, or {MERGE_REMEDY}"
            )
        rank, (a_name, b_name) = config.rank(module), factor_names(module)
        a, b = saved.take(module, a_name, rank, None), saved.take(module, b_name, None, rank)
        if last_name(module) in (EMBEDDING, HEAD):
            ends[last_name(module)] = Factors(a, b)
        yield module, Factors(a, b).times(config.scale(module))
    if config.ensure_weight_tying and saved.base.tied and ends:
        _check_tied(ends.get(EMBEDDING), ends.get(HEAD))


def pissa(saved: SavedTensors, config: LoraConfig) -> Iterator[Term]:
    """It was trained on a weight that lacks its largest singular components."""
    for module, weight in _with_base_weights(saved, config):
        wide = weight.double() if len(weight) <= weight.shape[1] else weight.double().T
        # Far quicker than an SVD, and in float64 no less exact.
        basis = torch.linalg.eigh(wide @ wide.T).eigenvectors[:, -config.rank(module) :]
        left, right = basis.float(), -(basis.T @ wide).float()
        is_wide = wide.shape == weight.shape
        yield module, Factors(right, left) if is_wide else Factors(left.T, right.T)
    yield from lora(saved, config)


def olora(saved: SavedTensors, config: LoraConfig) -> Iterator[Term]:
    """It was trained on `W - scale * Q[:, :r] @ R[:r]`, where `W = Q R`."""
    for module, weight in _with_base_weights(saved, config):
        basis = torch.linalg.qr(weight[:, : config.rank(module)]).Q
        yield module, Factors(basis.T @ weight, basis).times(-config.scale(module))
    yield from lora(saved, config)


def adalora(saved: SavedTensors, config: AdaloraConfig) -> Iterator[Term]:
    """`B (A * E)`, scaled for the rank that it started with."""
    for module in saved.modules_with("lora_E"):
        rank = config.rank(module)
        a, b = saved.take(module, "lora_A", rank, None), saved.take(module, "lora_B", None, rank)
        a = a * saved.take(module, "lora_E", rank, 1)
        if rank:
            yield module, Factors(a, b).times(config.lora_alpha / (config.init_r + 1e-5))


def loha(saved: SavedTensors, config: LohaConfig) -> Iterator[Term]:
    """The elementwise product of two products of rank r has one component for each pair."""
    for module in saved.modules_with("hada_w1_a"):
        rank = config.rank(module)
        check_largest_rank(rank * rank)
        b1 = saved.take(module, "hada_w1_a", None, rank)
        a1 = saved.take(module, "hada_w1_b", rank, None)
        b2 = saved.take(module, "hada_w2_a", *b1.shape)
        a2 = saved.take(module, "hada_w2_b", *a1.shape)
        a, b = (a1[:, None] * a2).flatten(0, 1), (b1[:, :, None] * b2[:, None]).flatten(1)
        yield module, Factors(a, b).times(config.scale(module))


def vera(saved: SavedTensors, config: VeraConfig) -> Iterator[Term]:
    """Two vectors for each module scale its corner of two shared matrices."""
    check_largest_rank(config.r)
    shapes = {module: saved.shape(module) for module in saved.modules_with("vera_lambda_b")}
    inputs = max((shape.inputs for shape in shapes.values()), default=1)
    outputs = max((shape.outputs for shape in shapes.values()), default=1)
    if config.save_projection:
        shared_a = saved.take("base_model", "vera_A", config.r, inputs)
        shared_b = saved.take("base_model", "vera_B", outputs, config.r)
    else:
        generator = torch.Generator().manual_seed(config.projection_prng_key)
        shared_a = _kaiming(config.r, inputs, generator)
        shared_b = _kaiming(outputs, config.r, generator)
    for module, shape in shapes.items():
        a = saved.take(module, "vera_lambda_d", config.r)[:, None] * shared_a[:, : shape.inputs]
        b = saved.take(module, "vera_lambda_b", shape.outputs)[:, None] * shared_b[: shape.outputs]
        yield module, Factors(a, b)


def tokens(saved: SavedTensors, config: UpdateConfig) -> Iterator[Term]:
    """The saved rows replace the base model's. A tied head gets them too, unless it has its own."""
    modules = {saved.target(module): module for module in saved.modules_with(TOKEN_ROWS)}
    for target, module in modules.items():
        indices, shape = trained_tokens(saved, config, module), saved.shape(module)
        is_embedding = last_name(module) == EMBEDDING
        count, width = (shape.inputs, shape.outputs)[:: 1 if is_embedding else -1]
        if max(indices) >= count:
            raise MisfitError(
                f"{quote(module)} has no row {max(indices)}; serve it on its own model"
            )
        check_largest_rank(len(indices))
        change = saved.take(module, TOKEN_ROWS, len(indices), width)
        change = change - saved.base.rows(target, indices)
        picks = torch.zeros(len(indices), count).scatter_(1, torch.tensor(indices)[:, None], 1)
        on_linear = Factors(change, picks.T)
        yield module, Factors(picks, change.T) if is_embedding else on_linear
        for head, embedding in saved.base.tied.items():
            if embedding == target and head not in modules:
                yield head, on_linear


# By `peft_type` and, for a LoRA whose initialisation changed the base weights, by that.
CONVERTERS: dict[str, tuple[type[UpdateConfig], Callable[[SavedTensors, Any], Iterator[Term]]]] = {
    "LORA": (LoraConfig, lora),
    "pissa": (LoraConfig, pissa),
    "olora": (LoraConfig, olora),
    "ADALORA": (AdaloraConfig, adalora),
    "LOHA": (LohaConfig, loha),
    "VERA": (VeraConfig, vera),
    # These have no factors of their own.
    "TRAINABLE_TOKENS": (TokensConfig, lambda *_: iter(())),
    "IA3": (UpdateConfig, lambda *_: iter(())),
}


def _with_base_weights(
    saved: SavedTensors, config: LoraConfig
) -> Iterator[tuple[str, torch.Tensor]]:
    """One at a time. PEFT leaves an embedding's weight as it is."""
    for module in saved.modules_with(*factor_names(HEAD)):
        check_largest_rank(2 * config.rank(module))
        if (target := saved.target(module)) in saved.base.tied:
            raise AdapterError(
                f"its initialisation changed {quote(module)} and with it the tied embeddings; "
                f"train it without that module, or {MERGE_REMEDY}"
            )
        saved.shape(module)
        yield module, saved.base.weight(target)


def _check_tied(embedding: Factors | None, head: Factors | None) -> None:
    """PEFT loads both into the same memory, so one would silently overwrite the other."""
    if not (embedding and head and head.a.equal(embedding.b.T) and head.b.equal(embedding.a.T)):
        raise AdapterError(
            "it sets ensure_weight_tying, but its factors for the embedding and the head differ; "
            "set that to false in its config to have them served as they were trained"
        )


def _kaiming(rows: int, columns: int, generator: torch.Generator) -> torch.Tensor:
    bound = math.sqrt(6 / columns)
    return torch.empty(rows, columns).uniform_(-bound, bound, generator=generator)
