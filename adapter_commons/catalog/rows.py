"""An adapter as a row of `versions`, or as an entry of its `parts`.

A replica of an older release may read the same rows. It cannot parse a kind that it lacks, and it
keeps the files of parts only for the kinds `pair` and `embedding`. So `kind` holds one of those two
where that matters, and `traits` the true one. A classifier is known by its `classes` alone, since a
replica of revision 006 parses the kind in `traits` too. Such replicas refuse the files when they
load them.
"""

from collections.abc import Mapping
from dataclasses import astuple, fields
from functools import lru_cache
from typing import Any

import msgspec

from adapter_commons.identity.adapter import Adapter, Basis, Kind
from adapter_commons.identity.classes import Classes

_TRAITS = ("vocabulary", "has_head", "is_scaled", "expert_rank", "is_text_only")
_NEWER_KINDS = (Kind.TOKEN_ROWS, Kind.TOKENIZER)
KINDS_WITH_PARTS = (Kind.PAIR, Kind.EMBEDDING)
# Most of a catalog's versions have the same, and it may have a million.
_shared_basis = lru_cache(64)(Basis)


def as_row(adapter: Adapter) -> dict[str, Any]:
    row = {field.name: getattr(adapter, field.name) for field in fields(Adapter)}
    row["traits"] = {name: row.pop(name) for name in _TRAITS} | {"kind": adapter.kind}
    if classes := row.pop("classes"):
        row["kind"] = Kind.EMBEDDING
        row["traits"] |= {"kind": Kind.EMBEDDING, "classes": msgspec.to_builtins(classes)}
    if basis := row.pop("basis"):
        row["traits"]["basis"] = astuple(basis)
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
    )
