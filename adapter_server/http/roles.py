"""What a route does with a request's `model` and `soft_prompt`."""

from enum import Enum, auto


class Role(Enum):
    # It applies both.
    GENERATES = auto()
    # It counts tokens, which a soft prompt does not change.
    COUNTS = auto()
    # It applies `model`, and refuses a soft prompt.
    TAKES_MODEL = auto()
    # It refuses both, or has no use for them.
    BASE_ONLY = auto()
