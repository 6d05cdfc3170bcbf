"""Keeps prompts out of the errors that vLLM logs while it serves a request.

The message of an exception may quote a body or a model's output. The caller still gets it, and the
log keeps the exception's type and its traceback.
"""

import logging
import traceback
from collections.abc import Iterator

from adapter_server.http.context import current_context


def keep_prompts_out_of(logger: logging.Logger) -> None:
    for handler in logger.handlers:
        handler.addFilter(_without_messages)


def _without_messages(record: logging.LogRecord) -> bool:
    if not ((context := current_context.get(None)) and context.trace):
        return True
    if isinstance(record.args, tuple):
        record.args = tuple(_named(a) if isinstance(a, BaseException) else a for a in record.args)
    if record.exc_info and (error := record.exc_info[1]):
        record.exc_info, record.exc_text = None, "\nIt was caused by:\n".join(_with_causes(error))
    return True


def _with_causes(error: BaseException | None) -> Iterator[str]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield "".join(traceback.format_tb(error.__traceback__)) + _named(error)
        error = error.__cause__


def _named(error: BaseException) -> str:
    return f"{type(error).__name__} (--enable-log-requests shows its message)"
