"""Decides what the user sees of vLLM's log: its warnings, and a failed start's cause in one line.

The engine's processes learn from two variables that a start is under way, and that its warnings
are of no use.
"""

import logging
import multiprocessing
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

from adapter_commons.errors import RefusalError, StartupError

logger = logging.getLogger(__name__)
# Names a file that exists only during a start, and takes the causes of its failure.
_CAUSES = "ADAPTER_SERVER_START_CAUSES"
_QUIET = "ADAPTER_SERVER_NO_VLLM_WARNINGS"
_REPORTERS = (
    *("vllm.v1.engine.core", "vllm.v1.engine.core_client", "vllm.v1.engine.async_llm"),
    *("vllm.v1.executor.multiproc_executor", "vllm.logging_utils.dump_input"),
)
# About speed, or about what this server has set itself. Any other warning is shown.
_NO_CONCERN = (
    *("Triton is not installed", "Model Runner V2 requires Triton", "is not found in LD_PRELOAD"),
    *("Enforce eager set", "Inductor compilation was disabled", "leaving Torch threads at"),
    *("The global random seed is set", "Reset SSM cache type to float32", "[shutdown]"),
    *("Found ulimit of", "different tokenizers for different LoRAs"),
    "to determine the original maximum length",
    "has no registered multimodal processor",
)
_LONGEST_CAUSE = 400


def watch_failures() -> None:
    for name in _REPORTERS:
        logging.getLogger(name).addFilter(_keep_cause)


def watch_vllm_log() -> None:
    """Call it in each process, once vLLM has set up its log. Another level is left alone."""
    watch_failures()
    theirs = logging.getLogger("vllm")
    if theirs.level == logging.ERROR:
        # vLLM's own handler stays at that level.
        theirs.setLevel(logging.WARNING)
        theirs.addHandler(_PassOn())
        if not multiprocessing.parent_process():
            from vllm.platforms import current_platform

            # vLLM gave these as it set up its log, before they could be passed on.
            _forget_warnings()
            current_platform.log_warnings()


@contextmanager
def without_warnings() -> Iterator[None]:
    try:
        with _variable(_QUIET, "1"):
            yield
    finally:
        _forget_warnings()


def _forget_warnings() -> None:
    """vLLM gives many warnings once in each process, even if nobody saw them that time."""
    from vllm.logger import _print_warning_once

    _print_warning_once.cache_clear()


@contextmanager
def explaining_failures() -> Iterator[None]:
    """If the engine fails meanwhile, the first error in any of its processes is the refusal."""
    if _CAUSES in os.environ:
        yield
        return
    with NamedTemporaryFile("r") as causes, _variable(_CAUSES, causes.name):
        try:
            yield
        except Exception as error:
            if not (cause := causes.readline().strip()):
                raise
            raise StartupError(cause) from error


def note_failure(error: BaseException | None) -> bool:
    """Returns whether the start's refusal will name the cause, so that no traceback is needed."""
    if not (name := os.getenv(_CAUSES)) or not Path(name).exists():
        return False
    if error:
        # An assertion may have no message but its own line.
        frames = traceback.extract_tb(error.__traceback__)
        cause = " ".join(str(error).split()) or (frames and frames[-1].line) or ""
        if not isinstance(error, RefusalError):
            cause = (
                f"vLLM's engine failed with {type(error).__name__}: {cause[:_LONGEST_CAUSE]} "
                "(VLLM_LOGGING_LEVEL=INFO shows where)"
            )
        with Path(name).open("a") as causes:
            causes.write(f"{cause}\n")
    return not logging.getLogger("vllm").isEnabledFor(logging.INFO)


def _keep_cause(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return record.levelno < logging.ERROR or not note_failure(error)


class _PassOn(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = " ".join(record.getMessage().split())
        is_wanted = _QUIET not in os.environ and not any(each in text for each in _NO_CONCERN)
        if record.levelno == logging.WARNING and is_wanted:
            logger.warning("vLLM: %s", text)


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)
