"""PEFT's `generate` in this process, with all concurrent requests in one batch."""

import time
from collections.abc import Sequence

import peft
import torch
import transformers

from adapter_server.client.api import Json
from benchmarks import adapters
from tests.support.models import SMOLLM
from tests.support.server import as_prompt_embeds


class Peft:
    def __init__(self) -> None:
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._base, adapted = (
            transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16)
            for _ in range(2)
        )
        first, *others = adapters.names("lora")
        in_16_bits = {"autocast_adapter_dtype": False}
        self._loras = peft.PeftModel.from_pretrained(
            adapted, adapters.folder(first), first, **in_16_bits
        )
        for name in others:
            self._loras.load_adapter(adapters.folder(name), name, **in_16_bits)
        self._loras.to(self._device).eval()
        self._table = self._base.get_input_embeddings().weight.detach().clone()
        self._base.to(self._device)

    def embeddings(self, body: Json) -> torch.Tensor:
        """The soft prompt's rows, then the prompt's."""
        rows = adapters.soft_rows(body["model"]).to(self._table.dtype)
        return torch.cat([rows, self._table[body["prompt"]]])

    def as_prompt_embeds(self, body: Json) -> Json:
        """The request as a client of stock vLLM must build it."""
        embeds = as_prompt_embeds(self.embeddings(body))
        return {**body, "model": "base", "prompt": None, "prompt_embeds": embeds}

    def requests_per_second(self, bodies: Sequence[Json], concurrency: int) -> float:
        started = time.perf_counter()
        for first in range(0, len(bodies), concurrency):
            self._generate(bodies[first : first + concurrency]).tolist()
        return len(bodies) / (time.perf_counter() - started)

    @torch.inference_mode()
    def _generate(self, batch: Sequence[Json]) -> torch.Tensor:
        count, models = batch[0]["max_tokens"], [body["model"] for body in batch]
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        if models[0].startswith("lora"):
            model, name, options["adapter_names"] = self._loras, "input_ids", models
            inputs = torch.tensor([body["prompt"] for body in batch])
        else:
            # A `PeftModel` takes one soft prompt for a batch. Its embeddings can be mixed.
            model, name = self._base, "inputs_embeds"
            inputs = torch.stack([self.embeddings(body) for body in batch])
        mask = torch.ones(inputs.shape[:2], dtype=torch.long, device=self._device)
        return model.generate(**{name: inputs.to(self._device)}, attention_mask=mask, **options)
