"""The kind `prefix`."""

from argparse import Namespace
from collections.abc import Mapping, Sequence

from adapter_commons.admission.limits import Room
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.kind import AdapterKind, Claim, Machine, Probe, Sized
from adapter_commons.worker.holder import Site
from prompt_adapter.prefix.reader import PEFT_TYPES, read_prefix
from prompt_adapter.prefix.writer import PrefixWriter


class Prefixes(AdapterKind):
    name = Kind.PREFIX
    readers = dict.fromkeys(PEFT_TYPES, read_prefix)
    # Its keys and values can only be recorded during a step, which the bridge does.
    probes = (Probe("a prefix made of real tokens", Claim.STANDS_FOR_TOKENS, lambda *_: {}),)
    off_flag = "--no-enable-prefix-adapters"

    def size(
        self, flags: Namespace, base: BaseModel, machine: Machine, adapters: Sequence[Sized]
    ) -> Room:
        return Room(0, 0, flags.max_cpu_prefix_adapters, flags.max_cpu_prefix_adapters)

    def missing_flags(self, adapter: Sized, room: Room) -> Mapping[str, object]:
        return {"--enable-prefix-adapters": room.off}

    def hold(self, site: Site, slots: int, slot_size: int) -> PrefixWriter:
        return PrefixWriter(site)
