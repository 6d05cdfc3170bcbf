"""What a kind of adapter must say about itself. `docs/contributing.md` tells how to add one."""

from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from adapter_commons.admission.limits import Room
from adapter_commons.identity.adapter import Adapter, Kind
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.checkpoint import LinearShape
from adapter_commons.identity.options import Options
from adapter_commons.identity.peft_files import PeftFiles
from adapter_commons.sources.peft_folder import PeftFolder
from adapter_commons.worker.holder import Holder, Site, Tensors

Reader = Callable[[PeftFolder, BaseModel, Options], CanonicalAdapter]
Sized = Adapter | CanonicalAdapter


@dataclass(frozen=True)
class Machine:
    is_cpu: bool
    # One worker's share of the free host memory.
    host_bytes: int


class Claim(Enum):
    """What the self-check expects of a made-up adapter."""

    # Its virtual tokens act as the given tokens.
    STANDS_FOR_TOKENS = auto()
    # With it, each alias acts as its token.
    RENAMES_TOKENS = auto()
    # With it, the id behind the base model's last acts as the first of the given tokens.
    ADDS_A_TOKEN = auto()
    # It changes the answer, and in the same way whether it runs alone or beside another request.
    CHANGES_ANSWER = auto()
    # Given a start, it changes nothing before that position.
    WAITS = auto()


@dataclass(frozen=True)
class Probe:
    """An adapter for the self-check. A worker makes its tensors from some tokens and as many
    aliases, and makes none if this model cannot take such an adapter.
    """

    what: str
    claim: Claim
    make: Callable[[Site, list[int], list[int]], Tensors]


class AdapterKind(ABC):
    name: Kind
    # By `peft_type`.
    readers: Mapping[str, Reader]
    probes: Sequence[Probe]
    # The flag that turns it off, if it has one.
    off_flag: str | None = None

    @abstractmethod
    def size(
        self, flags: Namespace, base: BaseModel, machine: Machine, adapters: Sequence[Sized]
    ) -> Room:
        """`adapters` are those of this kind that are given or stored at start-up."""

    def check_room(self, adapter: Sized, room: Room) -> None:  # noqa: B027
        """Raises `AdapterError` unless it fits into a slot."""

    def missing_flags(self, adapter: Sized, room: Room) -> Mapping[str, object]:
        """Flags of `serve`, each with a true value if a server with `room` lacks it."""
        return {}

    def shapes(self, adapter: CanonicalAdapter, base: BaseModel) -> dict[str, LinearShape]:
        """The modules that the engine must be able to adapt."""
        return {}

    def export(self, stored: PeftFiles, into: PeftFiles, base: BaseModel) -> None:
        """Adds a stored part to what PEFT will load. Earlier parts of its adapter are in there."""
        into.config |= stored.config
        into.tensors |= stored.tensors

    @abstractmethod
    def hold(self, site: Site, slots: int, slot_size: int) -> Holder:
        """Runs in each worker before it measures its memory, so allocate the slots here."""
