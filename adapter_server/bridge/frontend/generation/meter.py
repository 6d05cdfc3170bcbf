"""Counts the tokens that the engine has made for a prompt, and times them, however its run ends."""

import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from typing import Any

from vllm.outputs import RequestOutput
from vllm.v1.metrics.stats import RequestStateStats

from adapter_server.bridge.contract import frontend as patches
from adapter_server.serving.records import Account, Drafts, Run


@dataclass(eq=False)
class Piece:
    """One call to the engine."""

    # How long it has waited for its adapters.
    waited_s: float = 0
    # vLLM's record of each sequence. A record has no `stats` with `--disable-log-stats`.
    sequences: list[Any] = field(default_factory=list)
    submitted: float = 0

    def tokens(self) -> int:
        return sum(each.detokenizer.num_output_tokens() for each in self.sequences)

    def drafts(self) -> Drafts:
        """The engine tells of a sequence's drafts only if it has ended that sequence itself."""
        told = [each.spec_decode_metrics for each in self.sequences if each.spec_decode_metrics]
        accepted = (length * steps for each in told for length, steps in enumerate(each.histogram))
        return Drafts(sum(each.num_draft_tokens for each in told), sum(accepted))

    def times(self) -> tuple[float, float]:
        """The seconds since its submission that it has queued, and that it has run."""
        elapsed, stats = time.monotonic() - self.submitted, [s.stats for s in self.sequences]
        ran = max(s.last_token_ts - s.scheduled_ts if s else elapsed for s in stats)
        return elapsed - min(ran, elapsed), min(ran, elapsed)


_piece: ContextVar[Piece] = ContextVar("piece")


class Meter:
    """Of one prompt, or of one beam search."""

    def __init__(self, account: Account, prompt_tokens: int, *, is_search: bool = False) -> None:
        self.is_search = is_search
        # How many tokens the reply has, if that is not how many the engine has made.
        self.reply_tokens: int | None = None
        self._prompt_tokens, self._ended_tokens, self._has_run = prompt_tokens, 0, False
        self._pieces: set[Piece] = set()
        self._drafts = Drafts()
        self._first_token_s: float | None = None
        self._per_token_s: float | None = None
        self._is_cut_off: bool | None = None
        self._has_finished = self._was_aborted = False
        # Of the piece that has taken longest.
        self._times = (0.0, 0.0)
        self._held_back_s = self._waited_s = 0.0
        account.runs.append(self._run)

    @contextmanager
    def piece(self, held_back_s: float) -> Iterator[Piece]:
        """`held_back_s` is how long it has waited for its request's or its tenant's share."""
        # It is not reset, since a generator may be resumed by another task.
        _piece.set(piece := Piece())
        self._pieces.add(piece)
        self._held_back_s = max(self._held_back_s, held_back_s)
        try:
            yield piece
        finally:
            self._pieces.remove(piece)
            self._ended_tokens += piece.tokens()
            self._drafts += piece.drafts()
            self._time(piece)

    def note_ends(self, output: RequestOutput, *, has_text: bool = True) -> None:
        self._has_finished = output.finished
        for choice in output.outputs:
            self._was_aborted |= choice.finish_reason == "abort"
            if has_text and choice.finish_reason in ("stop", "length"):
                self._is_cut_off = self._is_cut_off or choice.finish_reason == "length"

    def _time(self, piece: Piece) -> None:
        if not piece.sequences:
            return
        self._has_run, self._times = True, max(self._times, piece.times(), key=sum)
        if (stats := piece.sequences[0].stats) and (made := stats.num_generation_tokens):
            if self._first_token_s is None:
                self._first_token_s, self._waited_s = stats.first_token_latency, piece.waited_s
            if made > 1:
                self._per_token_s = (stats.last_token_ts - stats.first_token_ts) / (made - 1)

    def _run(self) -> Run | None:
        for piece in self._pieces:
            self._time(piece)
        if not self._has_run:
            return None
        made = self._ended_tokens + sum(piece.tokens() for piece in self._pieces)
        tokens = made if self.reply_tokens is None else self.reply_tokens
        latencies, (queued, ran) = (self._first_token_s, self._per_token_s), self._times
        times = (self._held_back_s + queued, ran)
        ends = (self._is_cut_off, self._has_finished and not self._was_aborted)
        drafts = sum((piece.drafts() for piece in self._pieces), self._drafts)
        return Run(self._prompt_tokens, tokens, *latencies, *times, *ends, self._waited_s, drafts)


class _StatsOfWaiter(RequestStateStats):
    """vLLM takes its queue time, for its metric and for its span, from when the engine got the
    sequence. This moves that moment back to before the wait for the adapters.
    """

    waited_s = 0.0

    @property
    def queued_ts(self) -> float:
        return self._queued_ts and self._queued_ts - self.waited_s

    @queued_ts.setter
    def queued_ts(self, moment: float) -> None:
        self._queued_ts = moment

    def __copy__(self) -> Any:
        """A usual copy would move the moment a second time."""
        return RequestStateStats(
            **{name: getattr(self, name) for name in self.__dataclass_fields__}
        )


_search: ContextVar[Meter | None] = ContextVar("search", default=None)


def meter_sequences(engine: Any) -> None:
    outputs = engine.output_processor

    @patches.NEW_SEQUENCE.around(outputs)
    def add_request(add: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        add(request, *args, **kwargs)
        piece, sequence = _piece.get(None) or Piece(), outputs.request_states[request.request_id]
        piece.sequences.append(sequence)
        piece.submitted = piece.submitted or time.monotonic()
        if piece.waited_s and sequence.stats:
            stats = _StatsOfWaiter(**asdict(sequence.stats))
            stats.waited_s = piece.waited_s
            patches.SEQUENCE_STATS.set(sequence, stats)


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
            meter.note_ends(output)
            yield output
