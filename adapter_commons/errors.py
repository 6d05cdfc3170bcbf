"""Refusals. Each message names the cause and the remedy, and is fit to show to a user."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

_NAMES_SHOWN = 5
_QUOTED_LENGTH = 160
# How pydantic names one member of a union, in the place of a key.
_FORM = re.compile(r"str|int|float|bool|[\w-]+\[.+\]")


class RefusalError(Exception):
    """Something that the server will not do."""

    status = HTTPStatus.BAD_REQUEST


class AdapterError(RefusalError):
    """An adapter cannot be served exactly as PEFT would."""


class MisfitError(AdapterError):
    """An adapter's shapes are not those of the base model."""


class RequestError(RefusalError):
    """A request cannot be answered as it stands."""


class FieldError(RequestError):
    """One field of a body is not valid. A form shows `complaint` beside it."""

    def __init__(self, message: str, error: "ValidationError") -> None:
        super().__init__(message)
        first = error.errors()[0]
        self.field = str(first["loc"][0]) if first["loc"] else first.get("ctx", {}).get("field")
        self.complaint = first["msg"].removeprefix("Value error, ")


class OverflowedError(RequestError):
    """A forward pass left the range of its dtype, so its answer would mean nothing."""


class NotFoundError(RefusalError):
    """A name stands for nothing."""

    status = HTTPStatus.NOT_FOUND


class MethodError(RefusalError):
    """A path has no route for the request's method."""

    status = HTTPStatus.METHOD_NOT_ALLOWED

    def __init__(self, cause: str, allowed: list[str]) -> None:
        super().__init__(f"{cause}; use {' or '.join(allowed)}")
        self.allowed = allowed


class TooSlowError(RefusalError):
    """A request's body has not come in time."""

    status = HTTPStatus.REQUEST_TIMEOUT


class ConflictError(RefusalError):
    """A change does not go with what is there."""

    status = HTTPStatus.CONFLICT


class StaleError(RefusalError):
    """An adapter has changed since the caller read it."""

    status = HTTPStatus.PRECONDITION_FAILED


class TooLargeError(AdapterError):
    """An adapter's file is over a stated limit."""

    status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE


class UnauthorizedError(RefusalError):
    """A key is missing or wrong."""

    status = HTTPStatus.UNAUTHORIZED


class ForbiddenError(RefusalError):
    """The server's settings do not allow this."""

    status = HTTPStatus.FORBIDDEN


class BusyError(RefusalError):
    """Too many requests wait for their adapters, or one key or tenant has too much under way."""

    status = HTTPStatus.TOO_MANY_REQUESTS


class UnavailableError(RefusalError):
    """A stored adapter cannot be loaded."""

    status = HTTPStatus.SERVICE_UNAVAILABLE


class StorageError(RefusalError):
    """The store or the catalog cannot be written. The old state stands."""

    status = HTTPStatus.INSUFFICIENT_STORAGE


class OutageError(StorageError):
    """A shared store's database or bucket cannot be used. The cause is for the log alone."""

    status = HTTPStatus.SERVICE_UNAVAILABLE

    @classmethod
    def of(cls, what: str) -> "OutageError":
        return cls(f"{what} is unavailable, and only loaded adapters serve; try again shortly")


class StartupError(RefusalError):
    """The server cannot start with these settings or on this machine."""


class Reasons:
    """Gathers the refusals of several checks, so that a user learns of all at once."""

    def __init__(self) -> None:
        self._errors: list[AdapterError] = []

    def add(self, reason: str | None) -> None:
        if reason:
            self._errors.append(AdapterError(reason))

    @contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        except AdapterError as error:
            self._errors.append(error)

    def raise_any(self) -> None:
        if self._errors[1:]:
            joined = ". Also, ".join(dict.fromkeys(map(str, self._errors)))
            raise type(self._errors[0])(joined) from self._errors[0]
        if self._errors:
            raise self._errors[0]


@contextmanager
def naming_adapter(name: str) -> Iterator[None]:
    """Put the adapter's name on errors from code that sees only its files."""
    try:
        yield
    except (AdapterError, UnavailableError) as error:
        raise type(error)(f"adapter {quote(name)} is refused: {error}") from error


@contextmanager
def writing_to_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"the server cannot write to its disk ({error.strerror}), and nothing was changed; "
            "make room and try again"
        ) from error


@contextmanager
def reading_source() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AdapterError(
            f"its folder cannot be read ({error.strerror}); check the path and permissions"
        ) from error


def with_cause(error: BaseException) -> str:
    """For the log, which may show what a reply must not."""
    cause = error
    while cause.__cause__:
        cause = cause.__cause__
    return str(error) if isinstance(cause, RefusalError) else f"{error} ({quote(cause)})"


def first_complaint(error: "ValidationError") -> str:
    """Of a field that has several forms, it is about the form that fitted furthest."""
    first, *others = error.errors()
    if _FORM.fullmatch(str(first["loc"][1]) if first["loc"][1:] else ""):
        rivals = (each for each in others if each["loc"][:1] == first["loc"][:1])
        first = max([first, *rivals], key=lambda e: [at for at in e["loc"] if isinstance(at, int)])
        first["loc"] = (first["loc"][0], *first["loc"][2:])
    key = f"{quote('.'.join(map(str, first['loc'])))}: " if first["loc"] else ""
    return key + first["msg"]


def quote(value: object) -> str:
    """A user's value for a message: escaped, on one line and of bounded length."""
    text = repr(value)
    return text if len(text) <= _QUOTED_LENGTH else f"{text[:_QUOTED_LENGTH]}..."


def quote_some(names: Iterable[str]) -> str:
    """The first few of `names`, and how many are left out."""
    ordered = sorted(names)
    shown = ", ".join(quote(name) for name in ordered[:_NAMES_SHOWN])
    rest = len(ordered) - _NAMES_SHOWN
    return f"{shown} and {rest} more" if rest > 0 else shown


def is_panic(error: BaseException) -> bool:
    """Of a Rust library. No module has this class, and it is no `Exception`."""
    return type(error).__name__ == "PanicException"
