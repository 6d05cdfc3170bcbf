"""What the kinds that take the place of `lm_head` have in common."""

from argparse import Namespace
from collections.abc import Sequence

from adapter_commons.admission.limits import Room
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.checkpoint import LinearShape
from adapter_commons.kind import AdapterKind, Machine, Sized
from lora_bridge.factors import HEAD

_LOADED = 1024


class HeadKind(AdapterKind):
    """Its adapters need no slots."""

    def size(
        self, flags: Namespace, base: BaseModel, machine: Machine, adapters: Sequence[Sized]
    ) -> Room:
        return Room(0, 0, _LOADED, _LOADED)

    def shapes(self, adapter: CanonicalAdapter, base: BaseModel) -> dict[str, LinearShape]:
        return {HEAD: LinearShape(base.vocabulary, base.embedding_width)}
