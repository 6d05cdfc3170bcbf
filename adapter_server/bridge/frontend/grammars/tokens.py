"""What a sandbox gets to know of a vocabulary."""

import msgspec


class Tokens(msgspec.Struct, frozen=True):
    # The bytes that each id stands for.
    texts: list[bytes]
    special: list[int]
    end: int
