"""An adapter as a row of `versions`, or as an entry of its `parts`.

A replica of an older release may read the same rows. It cannot parse a kind that it lacks, and it
keeps the files of parts only for the kinds `pair` and `embedding`. So `kind` holds one of those two
where that matters, and `traits` the true one. Such a replica refuses the files when it loads them.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from adapter_commons.identity.adapter import Adapter, Kind

_TRAITS = ("vocabulary", "has_head", "is_scaled")
_NEWER_KINDS = (Kind.TOKEN_ROWS, Kind.TOKENIZER)
KINDS_WITH_PARTS = (Kind.PAIR, Kind.EMBEDDING)


def as_row(adapter: Adapter) -> dict[str, Any]:
    row = {field.name: getattr(adapter, field.name) for field in fields(Adapter)}
    row["traits"] = {name: row.pop(name) for name in _TRAITS} | {"kind": adapter.kind}
    row["parts"] = [as_row(part) for part in adapter.parts]
    if adapter.kind in _NEWER_KINDS or (adapter.parts and adapter.kind not in KINDS_WITH_PARTS):
        row["kind"] = Kind.EMBEDDING
    return row


def from_row(row: Mapping[Any, Any]) -> Adapter:
    traits = dict(row.get("traits") or {})
    return Adapter(
        digest=row["digest"],
        kind=Kind(traits.pop("kind", row["kind"])),
        peft_type=row["peft_type"],
        size_bytes=row["size_bytes"],
        virtual_tokens=row["virtual_tokens"],
        rank=row["rank"],
        warnings=tuple(row["warnings"]),
        has_chat_template=row["has_chat_template"],
        made_from=row["made_from"],
        parts=tuple(map(from_row, row["parts"])),
        **{name: traits[name] for name in _TRAITS if name in traits},
    )
