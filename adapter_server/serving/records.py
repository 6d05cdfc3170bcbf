"""What a request has used: an account while it runs, and a record once it has finished."""

from collections.abc import Callable
from dataclasses import dataclass, field

from adapter_commons.catalog.records import Version
from adapter_commons.identity.callers import Caller


@dataclass(frozen=True, slots=True)
class Run:
    """What the engine has done for one prompt."""

    prompt_tokens: int
    completion_tokens: int = 0
    first_token_s: float | None = None


@dataclass(frozen=True, slots=True)
class Overflow:
    message: str
    # False if rows that came with the request may be the cause.
    blames_adapters: bool


@dataclass(frozen=True, slots=True)
class FinishedRequest:
    billed_to: Caller | None
    model: str
    versions: tuple[Version, ...]
    runs: tuple[Run, ...]
    has_failed: bool
    overflow: Overflow | None

    @property
    def prompt_tokens(self) -> int:
        return sum(run.prompt_tokens for run in self.runs)

    @property
    def completion_tokens(self) -> int:
        return sum(run.completion_tokens for run in self.runs)

    @property
    def first_token_seconds(self) -> list[float]:
        return [run.first_token_s for run in self.runs if run.first_token_s]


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
    has_failed: bool = False
    overflow: Overflow | None = None
    _is_closed: bool = False

    def close(self) -> FinishedRequest | None:
        """Only the first call returns the record, so that no request counts twice."""
        if self._is_closed:
            return None
        self._is_closed = True
        runs = tuple(filter(None, (run() for run in self.runs)))
        return FinishedRequest(
            self.billed_to, self.model, self.versions, runs, self.has_failed, self.overflow
        )
