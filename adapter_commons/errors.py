"""Refusals. Each message names the cause and the remedy, and is fit to show to a user."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from http import HTTPStatus

_NAMES_SHOWN = 5
_QUOTED_LENGTH = 160


class RefusalError(Exception):
    """Something that the server will not do."""

    status = HTTPStatus.BAD_REQUEST


class AdapterError(RefusalError):
    """An adapter cannot be served exactly as PEFT would."""


class RequestError(RefusalError):
    """A request cannot be answered as it stands."""


class NotFoundError(RefusalError):
    """A name stands for nothing."""

    status = HTTPStatus.NOT_FOUND


class StartupError(RefusalError):
    """The server cannot start with these settings or on this machine."""


@contextmanager
def naming_adapter(name: str) -> Iterator[None]:
    """Put the adapter's name on errors from code that sees only its files."""
    try:
        yield
    except AdapterError as error:
        raise AdapterError(f"adapter {quote(name)} is refused: {error}") from error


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
