"""The kind `embedder`."""

from types import MappingProxyType

import msgspec

from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.encoding import Pooling
from adapter_commons.identity.peft_files import PeftFiles
from adapter_commons.worker.holder import Holder, Site, Tensors
from lora_bridge.embedder.export import export_embedder
from lora_bridge.embedder.reader import STORED_TYPE, read_stored_pooling
from lora_bridge.head_kind import HeadKind


class _Nothing(Holder):
    """A request tells the worker what to pool, and the API process runs the later stages."""

    def load(self, digest: str, tensors: Tensors) -> None:
        pass

    def drop(self, digest: str) -> None:
        pass

    def needs_steps(self, digest: str) -> bool:
        return False


class Embedders(HeadKind):
    name = Kind.EMBEDDER
    # A pooling is saved beside another adapter, where `read_embedder` finds it.
    readers = MappingProxyType({STORED_TYPE: read_stored_pooling})
    # The self-check of pooling needs no adapter.
    probes = ()

    def export(self, stored: PeftFiles, into: PeftFiles, base: BaseModel) -> None:
        pooling = msgspec.convert(stored.config["adapter_server_pooling"], Pooling)
        export_embedder(pooling, stored.tensors, into, base)

    def hold(self, site: Site, slots: int, slot_size: int) -> Holder:
        return _Nothing()
