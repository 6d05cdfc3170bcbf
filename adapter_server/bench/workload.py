"""Which requests a benchmark sends."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from adapter_server.client.api import Json

MIXES = ("uniform", "zipf")
# Every vocabulary has these, and its special tokens mostly lie elsewhere.
_TOKEN_IDS = range(20, 250)


@dataclass(frozen=True)
class Workload:
    models: Sequence[str]
    # `uniform` takes the models in turn. `zipf` draws the n-th with a weight of 1 / n.
    mix: str = "uniform"
    requests: int = 128
    concurrency: int = 32
    prompt_tokens: int = 32
    new_tokens: int = 32
    # None draws new prompts, so that a second run finds none of them in the prefix cache.
    seed: int | None = None

    def bodies(self) -> list[Json]:
        draw = random.Random(self.seed)
        models = list(islice(cycle(self.models), self.requests))
        if self.mix == "zipf":
            weights = [1 / rank for rank in range(1, len(self.models) + 1)]
            models = draw.choices(self.models, weights, k=self.requests)
        return [
            {
                "model": model,
                "prompt": draw.choices(_TOKEN_IDS, k=self.prompt_tokens),
                "max_tokens": self.new_tokens,
                "ignore_eos": True,
                "temperature": 0,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            for model in models
        ]
