"""Where our code runs inside the V1 model runner."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray

from adapter_commons.identity.adapter import Kind
from adapter_commons.worker.device_slots import device_indices
from adapter_server.bridge.contract import worker as patches
from adapter_server.bridge.messages import stamps_in
from adapter_server.bridge.scored_rows import first_scored_row
from adapter_server.bridge.worker.head import Head
from adapter_server.bridge.worker.overflow import OverflowWatch
from adapter_server.bridge.worker.steps import Edit, StepReader
from adapter_server.bridge.worker.towers import Towers
from adapter_server.bridge.worker.v1.sampler import mend_cpu_sampler, mend_sampler


def attach(runner: Any, steps: StepReader, edit: Edit, head: Head | None) -> None:
    @patches.V1_EMBED.around(runner)
    def preprocess_and_edit(preprocess: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        inputs, batch = preprocess(output, *args, **kwargs), runner.input_batch
        # With `ngram_gpu`, the runner has dropped some drafts from a copy of the scheduler's.
        steps.drafts = output.scheduled_spec_decode_tokens
        layout = (batch.req_ids, batch.num_computed_tokens_cpu, runner.query_start_loc.np)
        edit(*layout, runner.input_ids.gpu, inputs[1])
        return inputs

    # The runner replaces its batch as it starts, so this goes on the class.
    @patches.V1_PROMPT_IDS.around(type(runner.input_batch))
    def make_and_pad(make: Any, batch: Any) -> Any:
        ids = make(batch)
        if batch.req_prompt_embeds:
            is_token = batch.is_token_ids_tensor[: len(ids), : ids.shape[1]]
            ids.masked_fill_(~is_token, batch.vocab_size)
        return ids

    @patches.V1_SCORE.around(runner)
    def score_real_tokens(score: Any, hidden: torch.Tensor, counts: dict[str, int]) -> Any:
        scores: dict[str, Any] = {}
        with head.scoring(hidden) if head else nullcontext():
            # The ranks gather each request's logits together, and a set's order differs by process.
            for request_id in sorted(runner.num_prompt_logprobs.keys() & counts):
                request = runner.requests[request_id]
                computed = request.num_computed_tokens
                unasked = max(first_scored_row(request.sampling_params) - computed, 0)
                if left := max(counts[request_id] - unasked, 0):
                    # vLLM then takes the step to have begun at the first row that is asked for.
                    with patch.object(request, "num_computed_tokens", computed + unasked):
                        scores |= score(hidden[unasked:], {request_id: left})
        for request_id, rows in scores.items():
            if prefix := stamps_in(runner.requests[request_id].sampling_params).get(Kind.PREFIX):
                scores[request_id] = type(rows)(*(f[prefix.virtual_tokens :] for f in rows[:3]))
        return scores

    mend_sampler(runner)


def encode_in_turn(runner: Any, towers: Towers) -> None:
    @patches.V1_ENCODE.around(runner)
    def encode_each(encode: Any, output: Any) -> None:
        for images in towers.in_turn(output.scheduled_encoder_inputs):
            (own := copy(output)).scheduled_encoder_inputs = images
            encode(own)


def mend_for_cpu(runner: Any) -> None:
    mend_cpu_sampler()
    patches.V1_CLEAR.set(runner, lambda blocks: _clear_every_layer(runner, blocks))


def read_rows(runner: Any, pooled: Iterable[range]) -> NDArray[np.int64] | None:
    """Those of the step's hidden states that are used, or None if all may be."""
    if runner.num_prompt_logprobs or runner.speculative_config or runner.is_pooling_model:
        return None
    last = np.asarray(runner.query_start_loc.np[1 : runner.input_batch.num_reqs + 1], np.int64) - 1
    # A request's only pooled row in a step is also its last.
    more = [np.arange(rows.start, rows.stop) for rows in pooled if len(rows) > 1]
    return np.union1d(last, np.concatenate(more)) if more else last


def report_overflows(runner: Any, watch: OverflowWatch) -> None:
    broken = torch.empty(0)

    @patches.V1_SAMPLE_TOKENS.around(runner)
    def check_and_sample(sample_tokens: Any, grammars: Any) -> Any:
        nonlocal broken
        if (state := runner.execute_model_state) is None:
            return sample_tokens(grammars)
        batch, drafts, logits = runner.input_batch, state.spec_decode_metadata, state.logits
        one_each = torch.arange(1, len(logits) + 1, device=logits.device)
        ends = drafts.cu_num_sampled_tokens if drafts else one_each
        broken = watch.broken(logits, ends, runner.query_start_loc.gpu)
        unfinished = runner.discard_request_mask.np[: batch.num_reqs].nonzero()[0].tolist()
        if unfinished:
            broken[device_indices(unfinished, broken.device)] = False
        unused = unfinished + (broken.nonzero().flatten().tolist() if batch.generators else [])
        with _without(batch.generators, unused):
            return sample_tokens(grammars)

    @patches.V1_BOOKS.around(runner)
    def keep_books_and_report(keep_books: Any, *args: Any) -> tuple[Any, ...]:
        rest = keep_books(*args)[2:]
        if runner.use_async_scheduling:
            return {}, broken.int(), *rest
        counts = dict(zip(runner.input_batch.req_ids, broken.int().tolist(), strict=True))
        return counts, None, *rest


def _clear_every_layer(runner: Any, blocks: list[int]) -> None:
    layers = runner.compilation_config.static_forward_context
    caches = {
        cache.data_ptr(): cache
        for group in runner.kv_cache_config.kv_cache_groups
        for name in group.layer_names
        if isinstance(cache := getattr(layers.get(name), "kv_cache", None), torch.Tensor)
    }
    for cache in caches.values():
        for block in blocks:
            cache[block].zero_()


@contextmanager
def _without(generators: dict[int, Any], rows: list[int]) -> Iterator[None]:
    """A token that is thrown away must not use up a seeded request's random numbers.

    vLLM would rewind the generator instead, which kills the engine on a CPU.
    """
    taken = {row: generators.pop(row) for row in rows if row in generators}
    try:
        yield
    finally:
        generators.update(taken)
