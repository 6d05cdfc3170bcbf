"""Runs each input as a request for one token. The answer travels beside that token."""

import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from vllm.outputs import CompletionOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

from adapter_commons.errors import UnavailableError
from adapter_server.bridge.frontend.generation.pool import work_through
from adapter_server.bridge.frontend.generation.ticket import Ticket
from adapter_server.bridge.frontend.reading.inputs import Inputs

AnswerT = TypeVar("AnswerT")


async def run_each(
    inputs: Inputs,
    prompts: Sequence[list[int]],
    answer_in: Callable[[CompletionOutput], AnswerT | None],
    *,
    logprobs: int | None = None,
    pools_from: int | None = None,
) -> list[AnswerT]:
    """`pools_from` asks for the mean of the hidden states from that token on. -1 is the last."""
    client, lease, query = inputs.running.client, inputs.lease, inputs.query
    arrival = {"arrival_time": time.time()}
    await lease.reserve()
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=logprobs, detokenize=False)
    params.output_kind = RequestOutputKind.FINAL_ONLY
    options: dict[str, Any] = {"lora_request": Ticket(str(lease), lease), "reads": True}
    options |= {"pools_from": pools_from, "priority": query.priority}

    async def run(ids: list[int]) -> AnswerT:
        prompt = {"type": "token", "prompt_token_ids": ids, "cache_salt": query.cache_salt}
        outputs = client.generate(prompt | arrival, params, f"read-{uuid.uuid4().hex}", **options)
        (choice,) = [output async for output in outputs][-1].outputs
        if (answer := answer_in(choice)) is None:
            raise UnavailableError("the engine could not run an input; see its log for the cause")
        return answer

    # Twice the engine's batch keeps it full.
    return await work_through(prompts, run, 2 * client.batch_size)
