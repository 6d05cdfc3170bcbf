"""An adapter as a row of `versions`, or as an entry of its `parts`."""

from collections.abc import Mapping
from dataclasses import astuple, fields
from functools import lru_cache
from typing import Any

import msgspec

from adapter_commons.identity.adapter import Adapter, Basis, Kind
from adapter_commons.identity.classes import Classes
from adapter_commons.identity.encoding import Framing, Pooling

# These fields have no column of their own. They are in `traits`, as are `basis` and `_RECORDS`.
_TRAITS = ("vocabulary", "has_head", "is_scaled", "expert_rank", "has_tower", "is_text_only")
_RECORDS: dict[str, Any] = {"classes": Classes, "pooling": Pooling, "framing": Framing}
_RECORDS["invocation"] = tuple[int, ...]
# A catalog may have a million versions, and most of them can share one `Basis` object.
_shared_basis = lru_cache(64)(Basis)


def as_row(adapter: Adapter) -> dict[str, Any]:
    row = {field.name: getattr(adapter, field.name) for field in fields(Adapter)}
    row["traits"] = {name: row.pop(name) for name in _TRAITS}
    for name in _RECORDS:
        if record := row.pop(name):
            row["traits"][name] = msgspec.to_builtins(record)
    if basis := row.pop("basis"):
        row["traits"]["basis"] = astuple(basis)
    row["parts"] = [as_row(part) for part in adapter.parts]
    return row


def from_row(row: Mapping[Any, Any]) -> Adapter:
    traits = row.get("traits") or {}
    return Adapter(
        digest=row["digest"],
        kind=Kind(row["kind"]),
        basis=_shared_basis(*traits["basis"]) if "basis" in traits else None,
        peft_type=row["peft_type"],
        size_bytes=row["size_bytes"],
        virtual_tokens=row["virtual_tokens"],
        rank=row["rank"],
        warnings=tuple(row["warnings"]),
        has_chat_template=row["has_chat_template"],
        made_from=row["made_from"],
        parts=tuple(map(from_row, row["parts"])),
        **{name: traits[name] for name in _TRAITS if name in traits},
        **{
            name: msgspec.convert(traits[name], _RECORDS[name]) for name in traits.keys() & _RECORDS
        },
    )
