"""Complaints about a body's fields, in words for a person."""

import re

from pydantic import AfterValidator
from pydantic_core import PydanticCustomError


def matching(pattern: str, remedy: str) -> AfterValidator:
    """Pydantic's own complaint would show the pattern."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise complaint("", remedy)
        return text

    return AfterValidator(check)


def complaint(field: str, words: str) -> PydanticCustomError:
    """A check of a whole body names the `field` that a person should correct."""
    return PydanticCustomError("value_error", "{words}", {"field": field, "words": words})
