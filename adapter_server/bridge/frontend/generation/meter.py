"""Counts the tokens that the engine has made for a prompt, and bills them however it ends."""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from typing import Any

from adapter_server.bridge.contract import frontend as patches
from adapter_server.http.context import current_context

# vLLM's record of each sequence's tokens.
_sequences: ContextVar[list[Any]] = ContextVar("sequences")


class Meter:
    """Of one prompt, or of one beam search."""

    def __init__(self) -> None:
        # A search discards the outputs of its steps.
        self.has_run = self.is_search = False
        self._ended_tokens = 0
        self._counts: set[Callable[[], int]] = set()

    @contextmanager
    def piece(self) -> Iterator[Callable[[], int]]:
        """Around one call to the engine. It gives a count of the tokens that the call has made."""
        sequences = list[Any]()
        # It is not reset, since a generator may be resumed by another task.
        _sequences.set(sequences)

        def count() -> int:
            self.has_run |= bool(sequences)
            return sum(each.num_output_tokens() for each in sequences)

        self._counts.add(count)
        try:
            yield count
        finally:
            self._counts.remove(count)
            self._ended_tokens += count()

    def tokens(self) -> int:
        return self._ended_tokens + sum(count() for count in self._counts)


_search: ContextVar[Meter | None] = ContextVar("search", default=None)


def meter_sequences(engine: Any) -> None:
    outputs = engine.output_processor

    @patches.NEW_SEQUENCE.around(outputs)
    def add_request(add: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        add(request, *args, **kwargs)
        _sequences.get([]).append(outputs.request_states[request.request_id].detokenizer)


@contextmanager
def metered(prompt_tokens: int) -> Iterator[Meter]:
    """Around the run of one prompt. A prompt that never reaches the engine costs nothing."""
    context = current_context.get(None)
    if context is None or _search.get():
        yield _search.get() or Meter()
        return
    is_classifier = context.lease and context.lease.selection.classes
    with _billed(prompt_tokens, lambda made: 0 if is_classifier else made) as meter:
        yield meter


async def metered_search(outputs: Any, prompt_tokens: int) -> AsyncGenerator[Any, None]:
    """A beam search runs the engine once for each step and beam, and counts as its reply does."""
    answered = None
    with _billed(prompt_tokens, lambda made: made if answered is None else answered) as meter:
        meter.is_search = True
        _search.set(meter)
        async with aclosing(outputs):
            async for output in outputs:
                answered = sum(len(choice.token_ids) for choice in output.outputs)
                yield output


@contextmanager
def _billed(prompt_tokens: int, count: Callable[[int], int]) -> Iterator[Meter]:
    bill, meter = current_context.get().bill, Meter()

    def settle() -> None:
        made = meter.tokens()
        if meter.has_run:
            bill.add(prompt_tokens, count(made))

    with bill.ledger.settling(settle):
        yield meter
