"""The server's log: one line for each event, with its time in UTC, on standard error."""

import logging
import time

from cachetools import TTLCache

_PACKAGES = ("adapter_server", "adapter_commons", "prompt_adapter", "lora_bridge")
_QUIET_SECONDS = 300
_REMEMBERED = 10_000


class _OneLine(logging.Formatter):
    """Escapes line breaks and terminal codes, so that no user's text can pose as an event."""

    converter = staticmethod(time.gmtime)

    def formatMessage(self, record: logging.LogRecord) -> str:
        return _escaped(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        event, *traceback = super().format(record).split("\n")
        return "\n".join([event, *(f"    {_escaped(line)}" for line in traceback)])


def _escaped(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def log_events() -> None:
    """Call it in each of our processes. A logger that the operator has set up is left alone."""
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ"))
    for logger in map(logging.getLogger, _PACKAGES):
        if not logger.handlers:
            logger.addHandler(handler)
            logger.setLevel(logging.INFO)
            logger.propagate = False


class Incidents:
    """Logs a fault that every request meets anew, but the same line only once in five minutes."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._logged: TTLCache[str, bool] = TTLCache(_REMEMBERED, _QUIET_SECONDS)

    def report(self, line: str) -> None:
        if line not in self._logged:
            self._logger.warning("%s", line)
            self._logged[line] = True
