"""What an adapter may be called."""

import re

from adapter_commons.errors import AdapterError, RequestError, quote

MAX_NAME_LENGTH = 128

# `+` and `@` have a meaning in `model`. Every part between slashes starts with a letter or a
# digit, so that a name is also a URL path that no client rewrites.
_PART = r"[A-Za-z0-9][A-Za-z0-9._:-]*"
_NAME = re.compile(rf"{_PART}(/{_PART})*")


def is_name(text: str) -> bool:
    return len(text) <= MAX_NAME_LENGTH and bool(_NAME.fullmatch(text))


def is_prefix(text: str) -> bool:
    return text.endswith("/") and is_name(f"{text}x")


def check_prefix(text: str) -> None:
    if not is_prefix(text):
        meant = f"{text}/" if is_name(text) else "acme/"
        raise RequestError(
            f"{quote(text)} is no prefix; give the start of a name up to a slash, such as "
            f"{quote(meant)}"
        )


def prefixes_of(name: str) -> list[str]:
    """The shortest first. A prefix is among its own."""
    return [name[: at + 1] for at, letter in enumerate(name) if letter == "/"]


def check_name(name: str) -> None:
    if not is_name(name):
        raise AdapterError(
            f"{quote(name)} cannot name an adapter; use at most {MAX_NAME_LENGTH} ASCII letters, "
            "digits and . _ : - /, with a letter or digit first and after each /"
        )
