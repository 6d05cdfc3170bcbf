"""Matches the regular expressions of an adapter's config, within limits on what they may cost."""

import math
import re
import time
from typing import Any

import regex

from adapter_commons.errors import AdapterError, quote

MAX_LENGTH = 8192
# The engine unrolls counted repeats such as `{1000}` as it compiles, and nested ones multiply.
_MAX_REPEATS = 1000
_MATCH_SECONDS = 0.5
_TOTAL_SECONDS = 10


class Patterns:
    """Those of one config. Python's own engine has no time limit, and holds the GIL."""

    def __init__(self) -> None:
        self._compiled: dict[str, Any] = {}
        self._spent = 0.0

    def match(self, method: str, given: str, module: str, around: str = "{}") -> Any:
        """As `re`'s function `method`, for the pattern `around` with `given` in its braces."""
        pattern, started = around.format(given), time.thread_time()
        try:
            if self._spent > _TOTAL_SECONDS:
                raise TimeoutError
            if pattern not in self._compiled:
                self._compiled[pattern] = _compile(pattern, given)
            run = getattr(self._compiled[pattern], method)
            return run(module, concurrent=True, timeout=_MATCH_SECONDS)
        except TimeoutError as error:
            raise AdapterError(
                f"its patterns take too long to match, at {quote(given)}; name the modules in a "
                "list, or simplify the patterns"
            ) from error
        finally:
            self._spent += time.thread_time() - started


def _compile(pattern: str, given: str) -> Any:
    counts = (int(count[:9]) or 1 for count in re.findall(r"\{\s*0*(\d+)", given[:MAX_LENGTH]))
    if len(given) > MAX_LENGTH or math.prod(counts) > _MAX_REPEATS:
        raise AdapterError(
            f"the pattern {quote(given)} is over {MAX_LENGTH} characters or {_MAX_REPEATS} counted "
            "repeats; name the modules in a list, or simplify it"
        )
    try:
        re.compile(pattern)  # PEFT uses this engine, which accepts less.
        return regex.compile(pattern, cache_pattern=False)
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        raise AdapterError(
            f"the pattern {quote(given)} is not a regular expression ({error}); correct it"
        ) from error
