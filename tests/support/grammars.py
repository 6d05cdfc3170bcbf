"""Schemas that take gigabytes to compile: the first in llguidance, the second in xgrammar."""

ENDLESS = {"type": "array", "minItems": 100_000_000}
COUNTED = {
    "type": "object",
    "properties": {f"a{at}": {"type": "integer"} for at in range(3000)},
    "minProperties": 1500,
    "maxProperties": 2000,
}
