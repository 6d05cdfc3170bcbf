"""The server's log: one line for each event, with its time in UTC, on standard error."""

import logging
import time

_PACKAGES = ("adapter_server", "adapter_commons", "prompt_adapter", "lora_bridge")


class _OneLine(logging.Formatter):
    """Escapes line breaks and terminal codes, so that no user's text can pose as an event."""

    converter = staticmethod(time.gmtime)

    def formatMessage(self, record: logging.LogRecord) -> str:
        return _escaped(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        event, *traceback = super().format(record).split("\n")
        return "\n".join([event, *(f"    {_escaped(line)}" for line in traceback)])


def _escaped(text: str) -> str:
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
