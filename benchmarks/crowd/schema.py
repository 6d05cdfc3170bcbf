"""Draws JSON values from a server's OpenAPI schema."""

import random
from collections.abc import Callable, Mapping
from typing import Any

Schema = Mapping[str, Any]
# Gives a sensible value for a field of a certain name, which its type alone would rarely hit.
Hint = Callable[[random.Random], Any]

# No string is a URL, so no field can make the server fetch anything.
_STRINGS = ("", "a", "text", "é\U0001f600", "\0", "\ud800", "{", "{{ 1 / 0 }}", "a\nb", "x" * 300)
_INTEGERS = (0, 1, 1, 2, 3, 5, -1, -2, 40, 319, 320, 2**31, 2**63 - 1, -(2**63), 2**64, 10**30)
_NUMBERS = (0, 0.1, 0.5, 1, 1.5, 2, -1, 1e-300, 1e-40, 1e-8, 1e8, 1e300, float("inf"), float("nan"))
_ODD_SHARE = 0.1
_OPTIONAL_FIELDS = 4
_MAX_DEPTH = 6


class Drawer:
    def __init__(self, components: Schema, hints: Mapping[str, Hint], rng: random.Random) -> None:
        self._components, self._hints, self._rng = components, hints, rng

    def resolved(self, schema: Schema) -> Schema:
        return self._components[schema["$ref"].split("/")[-1]] if "$ref" in schema else schema

    def draw(self, schema: Schema, depth: int = 0) -> Any:
        rng, schema = self._rng, self.resolved(schema)
        if "const" in schema:
            return schema["const"]
        if "enum" in schema:
            return rng.choice(schema["enum"])
        if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            real = [choice for choice in choices if choice.get("type") != "null"]
            return self.draw(rng.choice(real if real and rng.random() < 0.9 else choices), depth)
        kinds = ("string", "integer", "number", "boolean", "null", "array", "object")
        kind = schema.get("type") or rng.choice(kinds)
        if kind == "object":
            return self._object(schema, depth)
        if kind == "array":
            count = rng.choice((0, 1, 1, 2, 3)) if depth < _MAX_DEPTH else 0
            return [self.draw(schema.get("items", {}), depth + 1) for _ in range(count)]
        plain = {"string": _STRINGS, "integer": _INTEGERS, "number": _NUMBERS, "null": (None,)}
        return rng.choice(plain.get(kind, (True, False)))

    def _object(self, schema: Schema, depth: int) -> dict[str, Any]:
        rng, fields = self._rng, schema.get("properties")
        if not fields:
            values = schema.get("additionalProperties")
            keys = rng.sample(("a", "5", "type", "kv_transfer_params"), rng.randint(0, 2))
            values = values if isinstance(values, dict) else {}
            return {key: self.draw(values, depth + 1) for key in keys if depth < _MAX_DEPTH}
        most = _OPTIONAL_FIELDS if depth == 0 else 2 * (depth < _MAX_DEPTH)
        optional = rng.sample(sorted(fields), min(rng.randint(0, most), len(fields)))
        drawn = {}
        for name in dict.fromkeys([*schema.get("required", ()), *optional]):
            hint = self._hints.get(name) if depth == 0 else None
            is_sensible = hint and rng.random() > _ODD_SHARE
            drawn[name] = hint(rng) if is_sensible else self.draw(fields.get(name, {}), depth + 1)
        return drawn
