"""Has a failure in detokenizing end only its own request.

vLLM detokenizes every request's tokens in one loop, and takes an error there for the engine's.
"""

from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakSet

from vllm.v1.engine.async_llm import InputStreamError
from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer
from vllm.v1.engine.logprobs import LogprobsProcessor

from adapter_server.bridge.contract import text as patches
from adapter_server.bridge.frontend.text.bounds import TextError
from adapter_server.bridge.frontend.text.tokenizer import is_panic, tokenizer_failed

_processors: WeakSet[Any] = WeakSet()


def contain_failures(output_processor: Any) -> None:
    _processors.add(output_processor)
    _patch_classes()


@cache
def _patch_classes() -> None:
    patches.DETOKENIZE.around(BaseIncrementalDetokenizer)(_contained)
    patches.DECODE_LOGPROBS.around(LogprobsProcessor)(_contained)


def _contained(update: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return update(owner, *args, **kwargs)
    except BaseException as error:
        queue = _queue_of(owner)
        if queue is None or not (isinstance(error, Exception) or is_panic(error)):
            raise
        refusal = error if isinstance(error, TextError) else tokenizer_failed(error)
        # On this error, vLLM aborts all sequences of the request, and then raises its cause.
        queue.put(InputStreamError(refusal))
        return None


def _queue_of(owner: object) -> Any:
    for processor in _processors:
        for state in processor.request_states.values():
            if state.detokenizer is owner or state.logprobs_processor is owner:
                return state.queue
    return None
