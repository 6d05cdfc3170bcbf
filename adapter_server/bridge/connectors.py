"""What each KV connector finds its entries by. That decides how adapters are kept apart in it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from adapter_commons.errors import quote

# In the `kv_connector_extra_config` of a connector that is not listed here: one of `Keys`.
DECLARED = "adapter_server_keys"
OURS, MULTI = "PrefixConnector", "MultiConnector"
_PAGE = "docs/kv-caches.md"


class Keys(StrEnum):
    # The cache salt, or vLLM's block hashes, which begin with it.
    SALT = "salt"
    # A request's token ids. The scheduler shows such a connector ids that depend on the salt.
    TOKENS = "tokens"


_KNOWN = {
    "OffloadingConnector": Keys.SALT,
    "SimpleCPUOffloadConnector": Keys.SALT,
    "MooncakeStoreConnector": Keys.SALT,
    "UMBPStoreConnector": Keys.SALT,
    # These two never give a request what another has computed.
    "HiSparseConnector": Keys.SALT,
    "ExampleHiddenStatesConnector": Keys.SALT,
    "LMCacheConnectorV1": Keys.TOKENS,
    "LMCacheConnectorV1Dynamic": Keys.TOKENS,
    # It also takes the salt, but its keys leave out prompt embeds.
    "LMCacheMPConnector": Keys.TOKENS,
    "HF3FSKVConnector": Keys.TOKENS,
}
_BY_ADDRESS = (
    "it loads the blocks that a request's kv_transfer_params point at, whichever adapter, version "
    "or tenant computed them; let the prefill and decode servers share a cache instead, such as "
    f"LMCacheMPConnector ({_PAGE})"
)
_MADE_UP = "it fills the KV cache with made-up values; measure with plain `vllm serve`"
_REFUSED = {
    **dict.fromkeys(("NixlConnector", "NixlPullConnector", "NixlPushConnector"), _BY_ADDRESS),
    **dict.fromkeys(("MooncakeConnector", "MooncakePullConnector", "MoRIIOConnector"), _BY_ADDRESS),
    **dict.fromkeys(("DecodeBenchConnector", "PrefillBenchConnector"), _MADE_UP),
    "ExampleConnector": "it stores blocks that are not yet computed when a prompt takes several "
    "steps; use LMCacheMPConnector or OffloadingConnector",
}


@dataclass(frozen=True)
class Connector:
    name: str
    # Empty for one of vLLM's registry.
    module: str = ""
    declared: object = None

    @property
    def is_ours(self) -> bool:
        return self.name == OURS and self.module.startswith("adapter_server.")

    @property
    def is_known(self) -> bool:
        """A class of another package may have a known one's name."""
        return self.name in _KNOWN and self.module.partition(".")[0] in ("", "vllm", "lmcache")

    @property
    def keys(self) -> Keys | None:
        if self.is_known:
            return _KNOWN[self.name]
        return next((keys for keys in Keys if keys == self.declared), None)

    @property
    def problem(self) -> str | None:
        """Why it is refused, and what to do."""
        if self.name in _REFUSED:
            return _REFUSED[self.name]
        if self.keys:
            return None
        given = "" if self.declared is None else f", not {quote(self.declared)}"
        return (
            "this server does not know how it finds its entries, so it might hand one adapter's "
            f'blocks to another; in its kv_connector_extra_config, set "{DECLARED}" to "tokens" '
            f'or "salt"{given}, as {_PAGE} explains'
        )


def connectors_in(transfer: Any) -> list[Connector]:
    """Those of a `KVTransferConfig`, ours too, with each `MultiConnector` replaced by its own."""
    return list(_flattened(vars(transfer))) if transfer and transfer.kv_connector else []


def keep_embedding_inputs_closed(config: Any, *, are_wanted: bool) -> None:
    """A connector that loads makes vLLM take every client's unchecked embeddings of images.

    Only the connectors that are refused here need those. `config` is the `VllmConfig`.
    """
    media = config.model_config.multimodal_config
    if media and not getattr(config.ec_transfer_config, "is_ec_consumer", False):
        media.enable_mm_embeds, media.allow_missing_mm_embeddings = are_wanted, False


def _flattened(settings: Mapping[str, Any]) -> Iterator[Connector]:
    name, module = settings.get("kv_connector"), settings.get("kv_connector_module_path") or ""
    extra = settings.get("kv_connector_extra_config") or {}
    if name == MULTI and module.partition(".")[0] in ("", "vllm"):
        for nested in extra.get("connectors", ()):
            yield from _flattened(nested if isinstance(nested, dict) else {"kv_connector": nested})
    else:
        yield Connector(str(name), module, extra.get(DECLARED))
