"""The chat templates of stored adapters."""

import asyncio
from collections import OrderedDict
from collections.abc import Mapping
from concurrent.futures import Executor

from adapter_commons.adapter import Selection
from adapter_commons.chat_template import stored_templates
from adapter_commons.errors import RequestError
from adapter_commons.store import Store


class Templates:
    def __init__(self, store: Store, threads: Executor, capacity: int) -> None:
        self._store, self._threads, self._capacity = store, threads, capacity
        self._cached: OrderedDict[str, Mapping[str, str]] = OrderedDict()

    async def of(self, selection: Selection) -> Mapping[str, str]:
        """Empty if the base model's apply."""
        found = [await self.get(a.digest) for a in selection.adapters if a.has_chat_template]
        if found and found[0] != found[-1]:
            raise RequestError(
                "the two adapters have different chat templates; add one of them without its "
                "own, or use /v1/completions"
            )
        return found[0] if found else {}

    async def get(self, digest: str) -> Mapping[str, str]:
        if digest not in self._cached:
            loop = asyncio.get_running_loop()
            self._cached[digest] = await loop.run_in_executor(self._threads, self._read, digest)
        self._cached.move_to_end(digest)
        if len(self._cached) > self._capacity:
            self._cached.popitem(last=False)
        return self._cached[digest]

    def _read(self, digest: str) -> Mapping[str, str]:
        with self._store.hold(digest):
            self._store.verify(digest)
            return stored_templates(self._store.path(digest))
