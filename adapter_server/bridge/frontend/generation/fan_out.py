"""Gives the engine a request's sequences a few at a time, so that it keeps nobody else waiting.

vLLM would queue them all at once, without leaving the event loop, and ahead of every later request.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from copy import copy

from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

from adapter_server.tenants.sequences import SequenceBudget

Outputs = AsyncGenerator[RequestOutput, None]
# Each sample takes the next seed, and the engine takes this one to mean none.
_NO_SEED, _INSTEAD = -1, 2**63 - 1


def fan_out(
    submit: Callable[[SamplingParams], Outputs], params: SamplingParams, budget: SequenceBudget
) -> Outputs:
    """The outputs that `submit(params)` would give."""

    async def piece(params: SamplingParams) -> Outputs:
        started: set[int] = set()
        scores = None
        async with budget.room_for(params.n), aclosing(submit(params)) as outputs:
            async for output in outputs:
                if len(started) < params.n:
                    # A sample's first output has the prompt's logprobs, unless vLLM merged it into
                    # another sample's. A stream with `echo` would then fail.
                    scores = scores or output.prompt_logprobs
                    if scores and any(choice.index not in started for choice in output.outputs):
                        output.prompt_logprobs = scores
                    started.update(choice.index for choice in output.outputs)
                yield output

    passes_no_seed = params.seed is not None and 0 < _NO_SEED - params.seed < params.n
    size = 1 if passes_no_seed else budget.piece
    if params.n <= size:
        return piece(params)
    return _in_pieces(piece, params, size, at_once=budget.size // size + 1)


async def _in_pieces(
    submit: Callable[[SamplingParams], Outputs], params: SamplingParams, size: int, at_once: int
) -> Outputs:
    arrived: asyncio.Queue[RequestOutput | Exception] = asyncio.Queue()

    firsts = range(0, params.n, size)
    unstarted = iter(firsts)

    async def run() -> None:
        try:
            for first in unstarted:
                await run_piece(first)
        except Exception as error:
            arrived.put_nowait(error)

    async def run_piece(first: int) -> None:
        own = copy(params)
        own.n = min(size, params.n - first)
        own.seed = None if params.seed is None else params.seed + first
        if own.seed == _NO_SEED:
            own.seed = _INSTEAD
        async for output in submit(own):
            output.outputs = [copy(choice) for choice in output.outputs]
            for choice in output.outputs:
                choice.index += first
            arrived.put_nowait(output)

    tasks = [asyncio.create_task(run()) for _ in firsts[:at_once]]
    running, choices = len(firsts), []
    try:
        while running:
            if isinstance(output := await arrived.get(), Exception):
                raise output
            running -= output.finished
            output.finished = not running
            if params.output_kind == RequestOutputKind.FINAL_ONLY:
                choices += output.outputs
                if running:
                    continue
                output.outputs = sorted(choices, key=lambda choice: choice.index)
            yield output
    finally:
        # The adapters may be unloaded once this returns, so wait until the engine has let go.
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
