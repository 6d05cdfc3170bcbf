"""The chat templates of stored adapters."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from cachetools import LRUCache

from adapter_commons.errors import RequestError
from adapter_commons.identity.adapter import Adapter, Selection
from adapter_commons.identity.mixes import Mix
from adapter_commons.store.files import Store
from adapter_commons.templates.chat_template import stored_templates
from adapter_server.serving.choice import refusing_mix
from lora_bridge.lora.merge import agreed_templates


class Templates:
    def __init__(
        self, store: Store, download: Callable[[Adapter], Awaitable[None]], capacity: int
    ) -> None:
        self._store, self._download = store, download
        self._cached: LRUCache[str, Mapping[str, str]] = LRUCache(capacity)

    async def of(self, selection: Selection) -> Mapping[str, str]:
        """Empty if the base model's apply."""
        found = [await self.get(a) for a in selection.adapters if a.has_chat_template]
        if found and found[0] != found[-1]:
            raise RequestError(
                "the two adapters have different chat templates; add one of them without its "
                "own, or use /v1/completions"
            )
        return found[0] if found else {}

    async def get(self, adapter: Adapter) -> Mapping[str, str]:
        if isinstance(adapter, Mix):
            found_in = [await self.get(lora) for lora in adapter.loras if lora.has_chat_template]
            with refusing_mix(adapter.made_from):
                return agreed_templates(found_in)
        digest = adapter.digest
        if (found := self._cached.get(digest)) is None:
            with self._store.hold(digest):
                if not self._store.is_here(digest):
                    await self._download(adapter)
                found = self._cached[digest] = await asyncio.to_thread(self._read, digest)
        return found

    def _read(self, digest: str) -> Mapping[str, str]:
        with self._store.reading(digest) as folder:
            return stored_templates(folder)
