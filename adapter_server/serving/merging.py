"""What a stored merge and a request's mix have in common: what they refuse, and their sum."""

from collections.abc import Iterable

from adapter_commons.catalog.records import Version
from adapter_commons.errors import AdapterError, quote
from adapter_commons.identity.adapter import Adapter, Kind, Selection
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.store.files import Store
from adapter_server.kinds import read_adapter
from adapter_server.serving.checker import Checker
from lora_bridge.lora.merge import merge


def mergeable(versions: Iterable[Version]) -> Selection:
    """The LoRA of each version, and the tokenizer that they have. It refuses all other adapters."""
    loras: list[Adapter] = []
    tokenizers: dict[str, Adapter] = {}
    for version in versions:
        lora, *others = version.adapter.stored
        kinds = {part.kind for part in version.adapter.stored} - {Kind.LORA, Kind.TOKENIZER}
        if kinds or lora.is_scaled or lora.invocation:
            own = "it is activated" if lora.invocation else "it scales layers"
            what = ", ".join(sorted(kind.label for kind in kinds)) or own
            raise AdapterError(f"{quote(version.name)} is no plain LoRA ({what}); merge LoRAs only")
        loras.append(lora)
        tokenizers |= {part.digest: part for part in others}
    found = Selection(tuple(loras), tokenizers=tuple(tokenizers.values()))
    found.check_one_tokenizer()
    return found


def merged(
    terms: Iterable[tuple[Adapter, float]], store: Store, checker: Checker
) -> CanonicalAdapter:
    """The weighted sum of stored LoRAs. It reads their files, so call it in a thread."""

    def read(lora: Adapter) -> CanonicalAdapter:
        with store.reading(lora.digest) as folder:
            return read_adapter(folder, checker.base)

    weighted = ((read(lora), weight) for lora, weight in terms)
    return merge(weighted, checker.base, checker.limits.max_adapter_bytes)
