"""The chat templates of stored adapters."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping

from adapter_commons.adapter import Adapter, Selection
from adapter_commons.chat_template import stored_templates
from adapter_commons.errors import RequestError
from adapter_commons.store import Store


class Templates:
    def __init__(
        self, store: Store, download: Callable[[Adapter], Awaitable[None]], capacity: int
    ) -> None:
        self._store, self._download, self._capacity = store, download, capacity
        self._cached: OrderedDict[str, Mapping[str, str]] = OrderedDict()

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
        digest = adapter.digest
        if digest not in self._cached:
            with self._store.hold(digest):
                if not self._store.is_here(digest):
                    await self._download(adapter)
                self._cached[digest] = await asyncio.to_thread(self._read, digest)
        self._cached.move_to_end(digest)
        if len(self._cached) > self._capacity:
            self._cached.popitem(last=False)
        return self._cached[digest]

    def _read(self, digest: str) -> Mapping[str, str]:
        self._store.verify(digest)
        return stored_templates(self._store.path(digest))
