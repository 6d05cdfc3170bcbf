"""The kind `embedding`."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from types import MappingProxyType

import torch

from adapter_commons.admission.limits import Room
from adapter_commons.errors import StartupError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.kind import AdapterKind, Claim, Machine, Probe, Sized
from adapter_commons.worker.holder import Site, Tensors
from lora_bridge.table.holder import Tables

_NO_ROOM = (
    "it replaces the embedding table (modules_to_save), and no room is set aside for one; restart "
    "with --max-embedding-adapters 1 or more"
)


def _with_aliases(site: Site, tokens: list[int], aliases: list[int]) -> Tensors:
    table = torch.zeros(site.vocabulary, site.width, dtype=site.dtype)
    table[tokens] = table[aliases] = site.embed(tokens).cpu() / (site.embedding_scale or 1)
    return {"table": table}


class EmbeddingTables(AdapterKind):
    name = Kind.EMBEDDING
    # PEFT saves a table as a part of a LoRA, so that kind's reader finds it.
    readers = MappingProxyType({})
    probes = (Probe("an embedding table", Claim.RENAMES_TOKENS, _with_aliases),)
    off_flag = "--max-embedding-adapters 0"

    def size(
        self, flags: Namespace, base: BaseModel, machine: Machine, adapters: Sequence[Sized]
    ) -> Room:
        count = flags.max_embedding_adapters
        return Room(count, 0, count, count, off=None if count else _NO_ROOM)

    def missing_flags(self, adapter: Sized, room: Room) -> Mapping[str, object]:
        return {"--max-embedding-adapters 1": room.off}

    def hold(self, site: Site, slots: int, slot_size: int) -> Tables:
        if site.embedding_scale is None:
            raise StartupError(
                "this model does more than look its tokens up in a table; restart without "
                "--max-embedding-adapters"
            )
        return Tables(site.empty(slots, site.vocabulary, site.width), site.embedding_scale)
