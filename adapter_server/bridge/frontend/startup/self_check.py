"""Proves at start-up that each kind that is on works on this model, runner and vLLM release.

Each kind makes up adapters whose effect is known, and they must score a text as they claim.
"""

import asyncio
import logging
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from adapter_commons.admission.limits import Limits
from adapter_commons.errors import StartupError
from adapter_commons.identity.adapter import Adapter, Kind, Selection
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.callers import ANONYMOUS
from adapter_commons.kind import Claim
from adapter_server.bridge.frontend.generation.request import stamped, without_placeholders
from adapter_server.bridge.frontend.generation.vocabulary import Vocabularies, using
from adapter_server.bridge.frontend.rpc import EngineWorkers
from adapter_server.bridge.vectors import pooling_from, vector_in
from adapter_server.kinds import KINDS

logger = logging.getLogger(__name__)
FAILED = "the start-up self-check failed"
_PROBE_TOKENS = 8
_NEIGHBOUR_TOKENS = 128
# Limits on the mean logprob difference. Batches of different shapes round differently.
_TOLERANCES = {torch.float32: 5e-3, torch.float16: 5e-2, torch.bfloat16: 0.25}
_QUANTISED_TOLERANCE = 0.5
# A single score strays further than a mean.
_ONE_SCORE_FACTOR = 4
_BASE = Selection()


async def self_check(
    workers: EngineWorkers, base: BaseModel, limits: Limits, vocabularies: Vocabularies
) -> None:
    """Raises `StartupError` unless every probe passes."""
    if problem := await workers.model_problem():
        raise StartupError(problem)
    if summary := await workers.backend_summary():
        logger.info("%s", summary)
    one_more = vocabularies.build(limits.vocabulary + 1)
    for name, room in limits.rooms.items():
        kind, trial = KINDS[name], _Trial(workers, base, room.slot_size or _PROBE_TOKENS)
        for number, probe in enumerate(() if room.off else kind.probes):
            with using(one_more if probe.claim is Claim.ADDS_A_TOKEN else None):
                problem = await trial.run(name, number, probe.claim)
            if problem:
                without = f", or start with {kind.off_flag}" if kind.off_flag else ""
                raise StartupError(
                    f"{FAILED}: {probe.what} would be answered wrongly "
                    f"({problem}); try without unusual engine options or with another vLLM{without}"
                )
    trial = _Trial(workers, base, _PROBE_TOKENS)
    if not limits.heads_off and (problem := await trial.check_pooling()):
        raise StartupError(
            f"{FAILED}: an embedder would be answered wrongly ({problem}); try without unusual "
            "engine options or with another vLLM"
        )


class _Trial:
    def __init__(self, workers: EngineWorkers, base: BaseModel, most_tokens: int) -> None:
        self._workers, self._engine, self._base = workers, workers.engine, base
        self._config = config = self._engine.model_config
        count = min(_PROBE_TOKENS, most_tokens, config.max_model_len // 3)
        self._head = [config.get_vocab_size() // 4 + 3 * step for step in range(count)]
        self._aliases = [token + 1 for token in self._head]
        # A trained model repeats what it has just read, so these scores hang on all of the head.
        self._tail = [*self._head, self._head[0]]
        self._of_base: list[float] = []

    async def run(self, kind: Kind, number: int, claim: Claim) -> str | None:
        """Says what is wrong, if anything is."""
        virtual_tokens = len(self._head) if claim is Claim.STANDS_FOR_TOKENS else 0
        probe = Adapter(uuid.uuid4().hex, kind, "", 0, virtual_tokens)
        tokens = [self._head, self._aliases]
        if self._base.has_layer_embeddings and kind is not Kind.PREFIX:
            if claim is Claim.ADDS_A_TOKEN:
                return None
            # Such a model knows a token by more than its embedding, so no row can stand for one.
            # The head's own tokens get other rows instead.
            tokens = tokens[::-1] if claim is Claim.RENAMES_TOKENS else tokens
            claim = claim if claim is Claim.WAITS else Claim.CHANGES_ANSWER
        if kind is Kind.PREFIX:
            for problem in filter(None, await self._engine.collective_rpc("connect_prefixes")):
                return str(problem)
        # For a prefix, the workers record this run.
        self._of_base = self._of_base or await self._score(self._head, _BASE)
        exists, problem = await self._workers.load_probe(probe, number, *tokens)
        if exists and not problem and claim is Claim.WAITS:
            problem = await self._check_start(Selection((probe,)))
        elif exists and not problem:
            problem = await self._compare(Selection.of([probe]) or _BASE, claim)
        await self._workers.unload(probe)
        return problem

    async def check_pooling(self) -> str | None:
        """A mean over two positions must lie halfway between the vectors of each."""
        tokens, last = self._tail, len(self._tail) - 1
        cases = [(tokens, last - 1), (tokens, last), (tokens[:-1], last - 1)]
        found = await asyncio.gather(*(self._pooled(*case) for case in cases))
        if not all(found):
            return "no vector came back"
        mean, one, other = (np.frombuffer(each, np.float32) for each in found if each)
        gap = np.linalg.norm(mean - (one + other) / 2) / np.linalg.norm(one)
        return None if gap <= self._tolerance else f"its mean is off by {gap:.3g} of its length"

    async def _pooled(self, tokens: list[int], first: int) -> bytes | None:
        outputs = self._submit(tokens, _BASE, first, max_tokens=1)
        return vector_in([output async for output in outputs][-1].outputs[0])

    @property
    def _tolerance(self) -> float:
        config = self._config
        return _QUANTISED_TOLERANCE if config.quantization else _TOLERANCES[config.dtype]

    async def _check_start(self, selection: Selection) -> str | None:
        """A LoRA that starts at the last token may change only the score of the next one."""
        last = len(self._head) + len(self._tail) - 1
        scores = await self._score(self._head, replace(selection, lora_start=last))
        gap = _gaps(scores[:-1], self._of_base[:-1])[0]
        return None if gap <= self._tolerance else f"its earlier logprobs are {gap:.3g} off"

    async def _compare(self, selection: Selection, claim: Claim) -> str | None:
        config, expected = self._config, self._of_base
        limits = [self._tolerance, _ONE_SCORE_FACTOR * self._tolerance]
        head = self._aliases if claim is Claim.RENAMES_TOKENS else []
        if claim is Claim.ADDS_A_TOKEN:
            head = [config.get_vocab_size(), *self._head[1:]]
        if claim is Claim.CHANGES_ANSWER:
            head, expected = self._head, await self._score(self._head, selection)
            if not any(effects := _gaps(expected, self._of_base)):
                return "it changes nothing"
            limits = [max(limit, effect / 4) for limit, effect in zip(limits, effects, strict=True)]
        # A request that is already decoding takes the batch's first row, and the first blocks.
        length = min(_NEIGHBOUR_TOKENS, config.max_model_len - len(self._tail))
        async with aclosing(self._submit(self._tail, _BASE, max_tokens=length)) as neighbour:
            await anext(neighbour)
            gaps = _gaps(await self._score(head, selection), expected)
        for gap, limit in zip(gaps, limits, strict=True):
            if not gap <= limit:
                return f"its logprobs are {gap:.3g} off, and the limit is {limit:.3g}"
        return None

    async def _score(self, head: list[int], selection: Selection) -> list[float]:
        """The logprob of each token of the tail but the first, and then of the best next one."""
        tokens = head + self._tail
        outputs = self._submit(tokens, selection, max_tokens=1, prompt_logprobs=0, logprobs=0)
        output = without_placeholders([o async for o in outputs][-1], selection.virtual_tokens)
        choice = output.outputs[0]
        if choice.finish_reason == "error":
            return [float("nan")] * len(self._tail)
        scores = [*output.prompt_logprobs, *choice.logprobs]
        scored = [*zip([*tokens, *choice.token_ids], scores, strict=True)][-len(self._tail) :]
        return [logprobs[token].logprob for token, logprobs in scored]

    def _submit(
        self, tokens: list[int], selection: Selection, pools_from: int | None = None, **options: int
    ) -> AsyncGenerator[RequestOutput, None]:
        fresh, lora = uuid.uuid4().hex, self._workers.lora_request(selection)
        prompt, params = stamped(
            {"type": "token", "prompt_token_ids": tokens, "cache_salt": fresh},
            SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **options),
            selection,
            ANONYMOUS,
            self._base,
            self._engine.vllm_config,
        )
        if pools_from is not None:
            params = pooling_from(params, pools_from, len(tokens))
        # Under data parallelism, an RPC returns only this rank's reply.
        outputs: AsyncGenerator[RequestOutput, None] = self._engine.generate(
            prompt, params, fresh, lora_request=lora, data_parallel_rank=0
        )
        return outputs


def _gaps(one: list[float], other: list[float]) -> tuple[float, float]:
    """The mean, and that of the sampled token, whose logits take a way of their own."""
    gaps = [abs(a - b) for a, b in zip(one, other, strict=True)]
    return fmean(gaps), gaps[-1]
