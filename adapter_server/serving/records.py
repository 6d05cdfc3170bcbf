"""What a request has used: an account while it runs, and a record once it has finished."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from adapter_commons.catalog.records import Version
from adapter_commons.identity.callers import Caller


@dataclass(frozen=True, slots=True)
class Drafts:
    """Tokens of speculative decoding."""

    proposed: int = 0
    accepted: int = 0

    def __add__(self, other: "Drafts") -> "Drafts":
        return Drafts(self.proposed + other.proposed, self.accepted + other.accepted)


@dataclass(frozen=True, slots=True)
class Run:
    """What the engine has done for one prompt."""

    prompt_tokens: int
    completion_tokens: int = 0
    first_token_s: float | None = None
    # The mean from each token to the next.
    per_token_s: float | None = None
    queue_s: float = 0
    generate_s: float = 0
    # Whether an answer has hit the length limit. None if no text was generated to its end.
    is_cut_off: bool | None = None
    # False if the client has left, or a pause has cut it.
    has_ended: bool = True
    # How much of `first_token_s` it has waited for its adapters.
    waited_s: float = 0
    drafts: Drafts = field(default_factory=Drafts)


class Fault(IntEnum):
    """Why a request has no answer. Where both apply, it is a failure."""

    NONE = 0
    # The caller's, such as a prompt that is too long.
    MISTAKE = 1
    # The server's or the adapter's.
    FAILURE = 2


@dataclass(frozen=True, slots=True)
class Overflow:
    message: str
    # False if rows that came with the request may be the cause.
    blames_adapters: bool


@dataclass(frozen=True, slots=True)
class Draw:
    """How a request came to its versions."""

    # `Release.split` of each name whose split has chosen the version.
    splits: Mapping[str, int] = field(default_factory=dict)
    # See `group_of`.
    group: int = 0


@dataclass(slots=True)
class Waits:
    """The seconds before a request's adapters were ready, for the prompt that waited longest."""

    slot_s: float = 0
    load_s: float = 0
    # For its tokenizer, which comes before the other two.
    tokenizer_s: float = 0
    # Whether the client has left before they were ready.
    was_given_up: bool = False


@dataclass(frozen=True, slots=True)
class FinishedRequest:
    reply_id: str
    billed_to: Caller | None
    model: str
    versions: tuple[Version, ...]
    draw: Draw
    runs: tuple[Run, ...]
    waits: Waits
    fault: Fault
    overflow: Overflow | None
    arrived_at: float
    total_s: float

    @property
    def prompt_tokens(self) -> int:
        return sum(run.prompt_tokens for run in self.runs)

    @property
    def completion_tokens(self) -> int:
        return sum(run.completion_tokens for run in self.runs)

    @property
    def drafts(self) -> Drafts:
        return sum((run.drafts for run in self.runs), Drafts())

    @property
    def first_token_seconds(self) -> list[float]:
        return [run.first_token_s for run in self.runs if run.first_token_s]

    @property
    def is_unfinished(self) -> bool:
        return self.waits.was_given_up or not all(run.has_ended for run in self.runs)

    @property
    def is_cut_off(self) -> bool | None:
        return max((r.is_cut_off for r in self.runs if r.is_cut_off is not None), default=None)


@dataclass(eq=False)
class Account:
    # None for a request that usage leaves out, such as a call from Python.
    billed_to: Caller | None = None
    # As the request wrote it.
    model: str = ""
    # The versions that it counts for. They are set when a route starts to use them.
    versions: tuple[Version, ...] = ()
    # Each gives one prompt's run so far, or None if the prompt has not reached the engine.
    runs: list[Callable[[], Run | None]] = field(default_factory=list)
    reply_id: str = ""
    draw: Draw = field(default_factory=Draw)
    waits: Waits = field(default_factory=Waits)
    fault: Fault = Fault.NONE
    overflow: Overflow | None = None
    # They get the record, after it has been counted.
    observers: list[Callable[[FinishedRequest], None]] = field(default_factory=list)
    arrived_at: float = field(default_factory=time.time)
    _started: float = field(default_factory=time.monotonic)
    _is_closed: bool = False

    def fail(self, fault: Fault) -> None:
        self.fault = max(self.fault, fault)

    def close(self) -> FinishedRequest | None:
        """Only the first call returns the record, so that no request counts twice."""
        if self._is_closed:
            return None
        self._is_closed = True
        return FinishedRequest(
            self.reply_id,
            self.billed_to,
            self.model,
            self.versions,
            self.draw,
            tuple(filter(None, (run() for run in self.runs))),
            self.waits,
            self.fault,
            self.overflow,
            self.arrived_at,
            time.monotonic() - self._started,
        )
