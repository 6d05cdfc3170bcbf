"""The kinds `embedding`, with a whole matrix, and `token_rows`, with few rows of each."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from types import MappingProxyType

import torch

from adapter_commons.admission.limits import Room
from adapter_commons.errors import StartupError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.checkpoint import LinearShape
from adapter_commons.identity.peft_files import PeftFiles
from adapter_commons.kind import AdapterKind, Claim, Machine, Probe, Sized
from adapter_commons.worker.holder import Site, Tensors
from lora_bridge.export import export_table
from lora_bridge.factors import EMBEDDING, HEAD
from lora_bridge.table.holder import Tables
from lora_bridge.table.reader import STORED_TYPE, read_stored_table
from lora_bridge.table.table import Rows, Table

# On a CPU a slot takes memory only while it holds a table.
_CPU_SLOTS, _LOADED_ROWS = 4, 256
_NO_ROOM = (
    "it replaces the embedding table or the output head, and no room is set aside for one; restart "
    "with --max-embedding-adapters 1 or more"
)


def _rows_of(site: Site, tokens: list[int]) -> torch.Tensor:
    return site.embed(tokens).cpu() / (site.embedding_scale or 1)


def _with_aliases(site: Site, tokens: list[int], aliases: list[int]) -> Tensors:
    table = torch.zeros(max(*tokens, *aliases) + 1, site.width, dtype=site.dtype)
    table[tokens] = table[aliases] = _rows_of(site, tokens)
    return {} if site.embedding_scale is None else {"table": table}


def _head_rows(site: Site, tokens: list[int], _: list[int]) -> Tensors:
    noise = torch.randn(len(tokens), site.width, generator=torch.Generator().manual_seed(0))
    rows = Rows(8 * noise / site.width**0.5, torch.tensor(tokens))
    return Table(head=rows).tensors() if site.adapts_head else {}


def _added_token(site: Site, tokens: list[int], _: list[int]) -> Tensors:
    """It is read as the first of `tokens`, and is never likely."""
    if not site.extra_tokens:
        return {}
    rows = Rows(_rows_of(site, tokens[:1]).float(), torch.tensor([site.vocabulary]))
    shift = torch.zeros(site.vocabulary + 1)
    shift[-1] = -1e4
    return Table(site.vocabulary + 1, rows, shift=shift).tensors()


class _Tables(AdapterKind):
    def shapes(self, adapter: CanonicalAdapter, base: BaseModel) -> dict[str, LinearShape]:
        width, has_rows = base.embedding_width, Table.from_tensors(adapter.tensors).embedding
        shapes = {EMBEDDING: LinearShape(width, base.vocabulary)} if has_rows else {}
        return shapes | ({HEAD: LinearShape(base.vocabulary, width)} if adapter.has_head else {})

    def export(self, stored: PeftFiles, into: PeftFiles, base: BaseModel) -> None:
        export_table(Table.from_tensors(stored.tensors), into, base.checkpoint)


class EmbeddingTables(_Tables):
    name = Kind.EMBEDDING
    # PEFT saves a table as a part of a LoRA, so that kind's reader finds it there.
    readers = MappingProxyType({STORED_TYPE: read_stored_table})
    probes = (Probe("an embedding table", Claim.RENAMES_TOKENS, _with_aliases),)
    off_flag = "--max-embedding-adapters 0"

    def size(
        self, flags: Namespace, base: BaseModel, machine: Machine, adapters: Sequence[Sized]
    ) -> Room:
        if (count := flags.max_embedding_adapters) is None:
            count = _CPU_SLOTS if machine.is_cpu else int(bool(adapters))
        return Room(count, 0, count, count, off=None if count else _NO_ROOM)

    def missing_flags(self, adapter: Sized, room: Room) -> Mapping[str, object]:
        return {"--max-embedding-adapters 1": room.off}

    def hold(self, site: Site, slots: int, slot_size: int) -> Tables:
        return Tables(site, self.name, slots)


class TokenRows(_Tables):
    name = Kind.TOKEN_ROWS
    readers = MappingProxyType({})
    probes = (
        Probe("rows of the head", Claim.CHANGES_ANSWER, _head_rows),
        Probe("an added token", Claim.ADDS_A_TOKEN, _added_token),
    )
    off_flag = "--max-embedding-adapters 0 --max-extra-tokens 0"

    def size(
        self, flags: Namespace, base: BaseModel, machine: Machine, adapters: Sequence[Sized]
    ) -> Room:
        is_off = flags.max_embedding_adapters == flags.max_extra_tokens == 0
        off = f"it has token rows of its own; restart without {self.off_flag}"
        return Room(0, 0, _LOADED_ROWS, _LOADED_ROWS, off if is_off else None)

    def hold(self, site: Site, slots: int, slot_size: int) -> Tables:
        if site.extra_tokens and (site.embedding_scale is None or not site.adapts_head):
            raise StartupError(
                "this model does more with its embedding or head than look rows up, so it cannot "
                "take added tokens; restart with --max-extra-tokens 0"
            )
        return Tables(site, self.name, 0)
