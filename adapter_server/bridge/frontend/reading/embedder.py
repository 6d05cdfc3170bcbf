"""Runs an embedder. The workers pool, and this process runs the stages that follow."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from cachetools import LRUCache
from safetensors.torch import load_file

from adapter_commons.errors import AdapterError, RequestError
from adapter_commons.identity.encoding import Framing, Pooling, PoolingMode
from adapter_commons.sources.peft_layout import WEIGHTS_FILE
from adapter_server.bridge.frontend.reading.inputs import Inputs
from adapter_server.bridge.frontend.reading.runs import run_each
from adapter_server.bridge.frontend.startup.engine import Running
from adapter_server.bridge.vectors import vector_in
from adapter_server.queries.reading import Input, Reading
from adapter_server.serving.lease import Lease
from lora_bridge.embedder.reader import base_embedder
from lora_bridge.embedder.stages import finished

Tensors = Mapping[str, torch.Tensor]
# The weights of dense stages, by digest.
_weights: LRUCache[str, Tensors] = LRUCache(2**28, lambda own: sum(t.nbytes for t in own.values()))


@dataclass(frozen=True)
class Embedder:
    running: Running
    lease: Lease
    pooling: Pooling
    framing: Framing
    tensors: Tensors

    @classmethod
    async def of(cls, running: Running, lease: Lease) -> "Embedder | None":
        """None if the lease is on something else."""
        selection = lease.selection
        if selection.pooling and selection.framing:
            return cls(running, lease, selection.pooling, selection.framing, await _stages(lease))
        if selection.adapters:
            return None
        try:
            own = await asyncio.to_thread(base_embedder, running.base)
        except AdapterError as error:
            raise RequestError(str(error)) from error
        if own and running.limits.heads_off:
            raise RequestError(f"the base model gives no vectors, since {running.limits.heads_off}")
        if not (own and own.pooling and own.framing):
            return None
        return cls(running, lease, own.pooling, own.framing, own.tensors)

    @classmethod
    async def required(cls, running: Running, lease: Lease) -> "Embedder":
        if embedder := await cls.of(running, lease):
            return embedder
        remedy = (
            "name an adapter that sentence-transformers saved, or one that was added with "
            "pooling=lasttoken or pooling=mean"
        )
        if lease.selection.classes:
            remedy = "send this classifier to POST /classify or /rerank"
        raise RequestError(f"{lease.who} is no embedder; {remedy}")

    async def embed(
        self, query: Reading, given: Sequence[Input], dimensions: int | None = None
    ) -> tuple[torch.Tensor, int]:
        """Returns `[inputs, dimensions]`, and how many tokens it has read."""
        if (dimensions or 0) > (most := self.pooling.dimensions):
            raise RequestError(f"{self.lease.who} gives {most} dimensions; ask for at most so many")
        inputs = Inputs(self.running, self.lease, query, self.framing)
        prompts = await inputs.tokenize(given)
        has_prompt = isinstance(given[0], str) and not self.pooling.includes_prompt
        skipped = await inputs.prompt_tokens() if has_prompt else 0
        for index, ids in enumerate(prompts):
            if len(ids) <= skipped:
                raise RequestError(
                    f"input {index} has no token behind its prompt; send a text, and truncate it "
                    f"to more than {skipped} tokens"
                )
        first = skipped if self.pooling.mode is PoolingMode.MEAN else -1
        pooled = await run_each(inputs, prompts, vector_in, pools_from=first)
        vectors = await asyncio.to_thread(self._finished, pooled, dimensions)
        return vectors, sum(map(len, prompts))

    def _finished(self, pooled: list[bytes], dimensions: int | None) -> torch.Tensor:
        rows = torch.frombuffer(bytearray().join(pooled), dtype=torch.float32).view(len(pooled), -1)
        vectors = finished(rows, self.pooling, self.tensors, dimensions)
        if not (rows.isfinite().all() and vectors.isfinite().all()):
            raise self.lease.overflow(has_own_rows=False)
        return vectors


async def _stages(lease: Lease) -> Tensors:
    part = next(part for part in lease.selection.weights if part.pooling)
    if not (part.pooling and part.pooling.has_weights):
        return {}
    if (found := _weights.get(part.digest)) is None:
        file = await lease.checked_folder(part) / WEIGHTS_FILE
        found = await asyncio.to_thread(load_file, file, backend="pread")
        with suppress(ValueError):  # It is larger than the cache.
            _weights[part.digest] = found
    return found
