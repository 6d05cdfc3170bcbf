"""PEFT's `generate` in this process, with all concurrent requests in one batch."""

import time
from collections.abc import Sequence

import peft
import torch
import transformers

from adapter_server.bench.workload import Workload
from adapter_server.client.api import Json
from benchmarks import adapters
from tests.support.models import SMOLLM
from tests.support.server import as_prompt_embeds


class Peft:
    def __init__(self, dtype: str) -> None:
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        adapted = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype)
        self._table = adapted.get_input_embeddings().weight.detach().clone()
        first, *others = adapters.names("lora")
        as_the_base = {"autocast_adapter_dtype": False}
        self._loras = peft.PeftModel.from_pretrained(
            adapted, adapters.folder(first), first, **as_the_base
        )
        for name in others:
            self._loras.load_adapter(adapters.folder(name), name, **as_the_base)
        self._loras.to(self._device).eval()

    def embeddings(self, body: Json) -> torch.Tensor:
        """The soft prompt's rows, then the prompt's."""
        rows = adapters.soft_rows(body["model"]).to(self._table.dtype)
        return torch.cat([rows, self._table[body["prompt"]]])

    def as_prompt_embeds(self, body: Json) -> Json:
        """The request as a client of stock vLLM must build it."""
        embeds = as_prompt_embeds(self.embeddings(body))
        return {**body, "model": "base", "prompt": None, "prompt_embeds": embeds}

    def rate(self, workload: Workload) -> float:
        bodies, concurrency = workload.bodies(), workload.concurrency
        started = time.perf_counter()
        for first in range(0, len(bodies), concurrency):
            self._generate(bodies[first : first + concurrency]).tolist()
        return len(bodies) / (time.perf_counter() - started)

    @torch.inference_mode()
    def _generate(self, batch: Sequence[Json]) -> torch.Tensor:
        count, models = batch[0]["max_tokens"], [body["model"] for body in batch]
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        ids = torch.tensor([body["prompt"] for body in batch], device=self._device)
        return self._loras.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), adapter_names=models, **options
        )
