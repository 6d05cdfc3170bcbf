"""Causal attention written out, so that its weights can be kept. Needs only torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class AttentionRule:
    scale: float
    # A token sees this many positions, its own included.
    window: int | None = None
    soft_cap: float | None = None
    alibi_slopes: Sequence[float] | None = None


def attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, rule: AttentionRule
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each head's weights (`[tokens, seen]`) and output (`[tokens, head size]`), in float32.

    queries: `[tokens, heads, head size]`, of the last positions; keys and values: `[seen,
    key-value heads, head size]`. One head at a time bounds the memory.
    """
    positions = torch.arange(len(keys), device=keys.device)
    distance = positions[-len(queries) :, None] - positions
    hidden = (distance < 0) | (distance >= (rule.window or len(keys)))
    group = queries.shape[1] // keys.shape[1]
    for head in range(queries.shape[1]):
        scores = queries[:, head].float() @ keys[:, head // group].float().T * rule.scale
        if rule.soft_cap:
            scores = torch.tanh(scores / rule.soft_cap) * rule.soft_cap
        if rule.alibi_slopes:
            scores -= rule.alibi_slopes[head] * distance
        weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1)
        yield weights, weights @ values[:, head // group].float()
