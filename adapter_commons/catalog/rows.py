"""An adapter as a row of `versions`, or as an entry of its `parts`.

A replica of an older release may read the same rows. It cannot parse a kind that it lacks, and it
keeps the files of parts only for the kinds `pair` and `embedding`. So `kind` holds one of those two
where that matters, and `traits` the true one. A classifier is known by its `classes` alone, since a
replica of revision 006 parses the kind in `traits` too. Such replicas refuse the files when they
load them.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import msgspec

from adapter_commons.identity.adapter import Adapter, Kind
from adapter_commons.identity.classes import Classes

_TRAITS = ("vocabulary", "has_head", "is_scaled", "expert_rank", "is_text_only")
_NEWER_KINDS = (Kind.TOKEN_ROWS, Kind.TOKENIZER)
KINDS_WITH_PARTS = (Kind.PAIR, Kind.EMBEDDING)


def as_row(adapter: Adapter) -> dict[str, Any]:
    row = {field.name: getattr(adapter, field.name) for field in fields(Adapter)}
    row["traits"] = {name: row.pop(name) for name in _TRAITS} | {"kind": adapter.kind}
    if classes := row.pop("classes"):
        row["kind"] = Kind.EMBEDDING
        row["traits"] |= {"kind": Kind.EMBEDDING, "classes": msgspec.to_builtins(classes)}
    row["parts"] = [as_row(part) for part in adapter.parts]
    if adapter.kind in _NEWER_KINDS or (adapter.parts and adapter.kind not in KINDS_WITH_PARTS):
        row["kind"] = Kind.EMBEDDING
    return row


def from_row(row: Mapping[Any, Any]) -> Adapter:
    traits = dict(row.get("traits") or {})
    classes = msgspec.convert(traits["classes"], Classes) if "classes" in traits else None
    return Adapter(
        digest=row["digest"],
        kind=Kind.CLASSIFIER if classes else Kind(traits.get("kind", row["kind"])),
        classes=classes,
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
