"""Bills the tokens that the engine has made for a prompt, however its request ends."""

from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, aclosing, nullcontext
from contextvars import ContextVar
from typing import Any

from adapter_server.bridge.contract import frontend as patches
from adapter_server.http.context import current_context

# vLLM's record of each sequence's tokens.
_sequences: ContextVar[list[Any]] = ContextVar("sequences")
_is_searching = ContextVar("is_searching", default=False)


def meter_sequences(engine: Any) -> None:
    outputs = engine.output_processor

    @patches.NEW_SEQUENCE.around(outputs)
    def add_request(add: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        add(request, *args, **kwargs)
        _sequences.get([]).append(outputs.request_states[request.request_id].detokenizer)


def metered(prompt_tokens: int) -> AbstractContextManager[None]:
    """Around the run of one prompt. A prompt that never reaches the engine costs nothing."""
    context = current_context.get(None)
    if context is None or _is_searching.get():
        return nullcontext()
    is_classifier = context.lease and context.lease.selection.classes
    return _billed(prompt_tokens, lambda made: 0 if is_classifier else made)


async def metered_search(outputs: Any, prompt_tokens: int) -> AsyncGenerator[Any, None]:
    """A beam search runs the engine once for each step and beam, and counts as its reply does."""
    answered = None
    _is_searching.set(True)
    with _billed(prompt_tokens, lambda made: made if answered is None else answered):
        async with aclosing(outputs):
            async for output in outputs:
                answered = sum(len(choice.token_ids) for choice in output.outputs)
                yield output


def _billed(prompt_tokens: int, count: Callable[[int], int]) -> AbstractContextManager[None]:
    bill, sequences = current_context.get().bill, list[Any]()
    # It is not reset, since a generator may be resumed by another task.
    _sequences.set(sequences)

    def settle() -> None:
        if sequences:
            bill.add(prompt_tokens, count(sum(each.num_output_tokens() for each in sequences)))

    return bill.ledger.settling(settle)
