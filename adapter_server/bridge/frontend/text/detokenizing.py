"""Has a failure in detokenizing end only its own request, and keeps each token's cost small.

vLLM detokenizes every request's tokens in one loop, and takes an error there for the engine's.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from weakref import WeakSet

from tokenizers import decoders
from vllm.v1.engine.async_llm import InputStreamError
from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer, FastIncrementalDetokenizer
from vllm.v1.engine.logprobs import LogprobsProcessor

from adapter_commons.errors import is_panic
from adapter_server.bridge.contract import text as patches
from adapter_server.bridge.frontend.text.bounds import TextError
from adapter_server.bridge.frontend.text.tokenizer import tokenizer_failed

# A character has up to four bytes, so the last three tokens may yet become one.
_OPEN_TOKENS = 3
# A stream holds tokens back until they give whole characters. It starts anew at these counts: first
# to forget most of a long prompt, and then to give out what it holds.
_FORGET_PROMPT, _GIVE_OUT = 4, 256
_PROMPT_TAIL = 256
_processors: WeakSet[Any] = WeakSet()


def contain_failures(output_processor: Any) -> None:
    _processors.add(output_processor)
    _patch_classes()


@cache
def _patch_classes() -> None:
    patches.DETOKENIZE.around(BaseIncrementalDetokenizer)(_contained)
    patches.DECODE_LOGPROBS.around(LogprobsProcessor)(_contained)
    patches.NEW_STREAM.around(FastIncrementalDetokenizer)(_begin)
    patches.STREAM_STEP.around(FastIncrementalDetokenizer)(_step)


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


@dataclass
class _Progress:
    # The tokens that last gave text. A decoder looks at them, as for a leading space.
    before: list[int]
    has_long_prompt: bool
    held: list[int] = field(default_factory=list)


def _begin(init: Callable[..., None], owner: Any, tokenizer: Any, request: Any) -> None:
    init(owner, tokenizer, request)
    prompt = request.prompt_token_ids or []
    owner.progress = _Progress(prompt[-_PROMPT_TAIL:], len(prompt) > _PROMPT_TAIL)


def _step(step: Callable[..., str | None], owner: Any, token: int) -> str | None:
    text, progress = step(owner, token), owner.progress
    progress.held.append(token)
    if text:
        progress.before, progress.held, progress.has_long_prompt = progress.held, [], False
    elif len(progress.held) >= (_FORGET_PROMPT if progress.has_long_prompt else _GIVE_OUT):
        return _start_anew(step, owner, progress)
    return text


def _start_anew(step: Callable[..., str | None], owner: Any, progress: _Progress) -> str:
    text, skips = "", owner.skip_special_tokens
    if not progress.has_long_prompt:
        text = owner.tokenizer.decode(progress.held[:-_OPEN_TOKENS], skip_special_tokens=skips)
        del progress.held[:-_OPEN_TOKENS]
    if text:
        progress.before = []
    progress.has_long_prompt = False
    owner.stream = decoders.DecodeStream(ids=progress.before, skip_special_tokens=skips)
    return text + "".join(step(owner, token) or "" for token in progress.held)
