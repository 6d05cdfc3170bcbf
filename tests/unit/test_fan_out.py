"""How the outputs of a request's samples are passed on."""

import asyncio

from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

from adapter_server.bridge.frontend.generation.fan_out import fan_out
from adapter_server.tenants.sequences import SequenceBudget


def test_each_streamed_sample_starts_with_the_prompts_logprobs():
    def output(index, scores):
        choice = CompletionOutput(index, "a", [7], None, None)
        return RequestOutput("id", None, [5], scores, [choice], finished=False)

    async def submit(_):
        yield output(0, [None])
        # vLLM merges the outputs that wait for a slow reader.
        merged = output(0, [])
        merged.add(output(1, [None]), aggregate=True)
        yield merged
        yield output(1, [])

    async def read():
        params = SamplingParams(n=2, prompt_logprobs=0, output_kind=RequestOutputKind.DELTA)
        return [out.prompt_logprobs async for out in fan_out(submit, params, SequenceBudget(8, 8))]

    assert asyncio.run(read()) == [[None], [None], []]
