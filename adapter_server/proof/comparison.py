"""Judges the engine's logprobs by those of Transformers in float32."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from adapter_server.proof.subjects import Forward

# For each single logprob, where the engine computes in float32.
_FLOAT32_LIMIT = 1e-3
# Otherwise the engine may stray this many times as far as Transformers does in 16 bits.
_ROUNDING_FACTOR = 8


@dataclass(frozen=True)
class Answer:
    """One request's tokens, and the engine's logprobs of a few candidates for the last of them."""

    # The prompt, and then what was generated.
    tokens: list[int]
    generated: int
    logprobs: list[dict[int, float]]
    is_alone: bool


@dataclass(frozen=True)
class Gap:
    where: str
    size: float
    limit: float
    # That of the answer in which the gap lies.
    prompt: list[int]

    @property
    def excess(self) -> float:
        """Above 1 if the gap is no rounding."""
        return self.size / self.limit if self.size == self.size else torch.inf


@torch.no_grad()
def widest_gap(answers: Sequence[Answer], exact: Forward, rounded: Forward | None) -> Gap:
    """`rounded` is the reference in 16 bits, if rounding in the engine is to be allowed for.

    Rounding then decides single tokens, for instance by picking another expert. So the medians of
    each stretch are compared, and a fault shows as long as it reaches most tokens of one.
    """
    stretches: list[tuple[str, torch.Tensor, list[int]]] = []
    own: list[torch.Tensor] = []
    for answer in answers:
        expected = _logprobs(exact, answer)
        served = [torch.tensor(list(row.values())) for row in answer.logprobs]
        prompt = answer.tokens[: -answer.generated]
        stretches += [(*each, prompt) for each in _stretches(answer, _gaps(served, expected))]
        if rounded:
            rounding = _gaps(_logprobs(rounded, answer), expected)
            own += [gaps for _, gaps in _stretches(answer, rounding)]
    measure: Any = torch.median if rounded else torch.max
    limit = _FLOAT32_LIMIT
    if rounded:
        limit = max(_ROUNDING_FACTOR * max(float(gaps.median()) for gaps in own), _FLOAT32_LIMIT)
    found = [Gap(where, float(measure(gaps)), limit, prompt) for where, gaps, prompt in stretches]
    return max(found, key=lambda gap: gap.excess)


def _logprobs(forward: Forward, answer: Answer) -> list[torch.Tensor]:
    logits = forward(answer.tokens[:-1])[-len(answer.logprobs) :]
    rows = zip(logits.float().log_softmax(-1), answer.logprobs, strict=True)
    return [row[list(candidates)] for row, candidates in rows]


def _gaps(rows: list[torch.Tensor], expected: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([(a - b).abs().max() for a, b in zip(rows, expected, strict=True)])


def _stretches(answer: Answer, gaps: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """A prompt's second half lies beyond the miniature's windows."""
    prompt, new = gaps[: -answer.generated], gaps[-answer.generated :]
    company = "alone" if answer.is_alone else "in a mixed batch"
    for half in prompt.chunk(2) if len(prompt) else ():
        yield f"reading a prompt {company}", half
    yield f"generating {company}", new
