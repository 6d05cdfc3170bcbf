"""Reads the adapters given by flag before the engine starts, to size it and to fail early."""

from collections.abc import Sequence
from dataclasses import dataclass

from adapter_commons.adapter import Kind
from adapter_commons.base_model import BaseModel
from adapter_commons.errors import AdapterError, naming_adapter
from adapter_commons.names import check_name
from adapter_server.families import read_adapter
from adapter_server.limits import Limits
from adapter_server.startup.flags import NamedSource
from lora_bridge.fit import slot_rank_for


@dataclass(frozen=True)
class Measured:
    name: str
    kind: Kind
    virtual_tokens: int
    rank: int


def measure(sources: Sequence[NamedSource], base: BaseModel) -> list[Measured]:
    """A folder's config decides its kind, whichever flag gave it."""
    measured: dict[str, Measured] = {}
    for given in sources:
        check_name(given.name)
        with naming_adapter(given.name):
            if given.name in measured or given.name in base.served_names:
                raise AdapterError("another adapter or the base model has that name; rename it")
            found = read_adapter(given.source, base)
            slot_rank_for(found.rank)
        measured[given.name] = Measured(given.name, found.kind, found.virtual_tokens, found.rank)
    return list(measured.values())


def check_room(measured: Sequence[Measured], limits: Limits) -> None:
    for adapter in measured:
        with naming_adapter(adapter.name):
            limits.check(adapter.kind, adapter.virtual_tokens, adapter.rank)
