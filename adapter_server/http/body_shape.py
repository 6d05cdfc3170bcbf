"""Bounds what a JSON body may hold, without parsing it. Routes parse it on the event loop."""

import json
import re
from collections.abc import Callable

import numpy as np
import regex

from adapter_commons.errors import RequestError, TooLargeError, quote
from adapter_commons.repeated_keys import repeated_key

MAX_DEPTH, MAX_SETTINGS, _MAX_STATE_VALUES = 100, 2048, 2**17
# A body may hold one value, and one list or object, for this many bytes of `--max-request-mib`.
_BYTES_PER_VALUE, _BYTES_PER_CONTAINER = 16, 512
_OTHER_BYTES = bytes(set(range(256)) - set(b'"[]{},'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_ANY_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_RAW_SURROGATE = re.compile(rb"\xed[\xa0-\xbf]")
_HIGH, _LOW = rb"\\u[dD][89abAB]..", rb"\\u[dD][c-fC-F].."
# This engine lets go of the GIL, and a body of emoji takes long.
_HALF_A_PAIR = regex.compile(rb"%s(?!%s)|%s(?<!%s.{6})" % (_HIGH, _LOW, _LOW, _HIGH))


def check_shape(body: bytes, max_request_bytes: int) -> None:
    max_values = max(max_request_bytes // _BYTES_PER_VALUE, 2**18)
    max_containers = max(max_request_bytes // _BYTES_PER_CONTAINER, 2**14)
    _check(body, max_values, max_containers, "split the request, or raise --max-request-mib")


def check_settings_shape(body: bytes) -> None:
    """A validator describes each wrong entry, which takes seconds for many thousands."""
    _check(body, MAX_SETTINGS, MAX_SETTINGS, "this route takes only a few settings")
    _check_no_repeats(body)


def check_state_shape(body: bytes) -> None:
    _check(body, _MAX_STATE_VALUES, _MAX_STATE_VALUES, "apply the names under one prefix at a time")
    _check_no_repeats(body)


def _check_no_repeats(body: bytes) -> None:
    if (key := repeated_key(body)) is not None:
        raise RequestError(f"{quote(key)} is given twice; give it once")


def _check(body: bytes, max_values: int, max_containers: int, remedy: str) -> None:
    if body.count(b"[") + body.count(b"{") > MAX_DEPTH or body.count(b",") >= max_values:
        marks = _structure(body)
        steps = _STEPS[marks]
        if np.count_nonzero(marks == ord(",")) >= max_values:
            raise TooLargeError(f"the body holds more than {max_values} values; {remedy}")
        if np.count_nonzero(steps > 0) > max_containers:
            raise TooLargeError(
                f"the body holds more than {max_containers} lists and objects; {remedy}"
            )
        if _is_too_deep(marks):
            field = _field_that(lambda part: _is_too_deep(_structure(part)), body)
            raise RequestError(f"{field} is nested more than {MAX_DEPTH} deep; flatten it")
    if _has_half_a_pair(body):
        raise RequestError(
            f"{_field_that(_has_half_a_pair, body)} holds half of a surrogate pair, which is no "
            "text; cut strings between whole characters"
        )


def _structure(body: bytes) -> np.ndarray:
    """The brackets and commas that lie outside of strings."""
    plain = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _OTHER_BYTES)
    marks = np.frombuffer(plain, np.uint8)
    outside: np.ndarray = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    return outside


def _is_too_deep(marks: np.ndarray) -> bool:
    steps = _STEPS[marks]
    return bool(steps[steps != 0].cumsum().max(initial=0) > MAX_DEPTH)


def _has_half_a_pair(body: bytes) -> bool:
    if not body.isascii() and _RAW_SURROGATE.search(body):
        return True
    if not _ANY_SURROGATE.search(body):
        return False
    return bool(_HALF_A_PAIR.search(body.replace(b"\\\\", b"__"), concurrent=True))


def _field_that(is_wrong: Callable[[bytes], bool], body: bytes) -> str:
    try:
        for name, value in json.loads(body).items():
            if is_wrong(json.dumps({name: value}).encode()):
                return f"the field {quote(name)}"
    except (ValueError, AttributeError, RecursionError):
        pass
    return "the body"
