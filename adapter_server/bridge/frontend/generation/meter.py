"""Counts the tokens that the engine has made for a prompt, however its run ends."""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from typing import Any

from adapter_server.bridge.contract import frontend as patches
from adapter_server.serving.records import Account, Run

# vLLM's record of each sequence's tokens.
_sequences: ContextVar[list[Any]] = ContextVar("sequences")


class Meter:
    """Of one prompt, or of one beam search."""

    def __init__(self, account: Account, prompt_tokens: int, *, is_search: bool = False) -> None:
        self.is_search = is_search
        self.first_token_s: float | None = None
        # How many tokens the reply has, if that is not how many the engine has made.
        self.reply_tokens: int | None = None
        self._prompt_tokens, self._ended_tokens, self._has_run = prompt_tokens, 0, False
        self._counts: set[Callable[[], int]] = set()
        account.runs.append(self._run)

    @contextmanager
    def piece(self) -> Iterator[Callable[[], int]]:
        """Around one call to the engine. It gives a count of the tokens that the call has made."""
        sequences = list[Any]()
        # It is not reset, since a generator may be resumed by another task.
        _sequences.set(sequences)

        def count() -> int:
            self._has_run |= bool(sequences)
            return sum(each.num_output_tokens() for each in sequences)

        self._counts.add(count)
        try:
            yield count
        finally:
            self._counts.remove(count)
            self._ended_tokens += count()

    def _run(self) -> Run | None:
        made = self._ended_tokens + sum(count() for count in self._counts)
        tokens = made if self.reply_tokens is None else self.reply_tokens
        return Run(self._prompt_tokens, tokens, self.first_token_s) if self._has_run else None


_search: ContextVar[Meter | None] = ContextVar("search", default=None)


def meter_sequences(engine: Any) -> None:
    outputs = engine.output_processor

    @patches.NEW_SEQUENCE.around(outputs)
    def add_request(add: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        add(request, *args, **kwargs)
        _sequences.get([]).append(outputs.request_states[request.request_id].detokenizer)


def meter_for(account: Account, prompt_tokens: int) -> Meter:
    """The steps of a beam search all get the meter of that search."""
    return _search.get() or Meter(account, prompt_tokens)


async def metered_search(
    outputs: Any, account: Account, prompt_tokens: int
) -> AsyncGenerator[Any, None]:
    """A beam search runs the engine once for each step and beam, and counts as its reply does."""
    _search.set(meter := Meter(account, prompt_tokens, is_search=True))
    async with aclosing(outputs):
        async for output in outputs:
            meter.reply_tokens = sum(len(choice.token_ids) for choice in output.outputs)
            yield output
