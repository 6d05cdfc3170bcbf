"""Merges a mix when the workers are to load it. Its files exist only until they have."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from adapter_commons.errors import UnavailableError
from adapter_commons.identity.adapter import Adapter
from adapter_commons.identity.mixes import Mix
from adapter_commons.store.files import Store
from adapter_server.serving.checker import Checker
from adapter_server.serving.choice import refusing_mix
from adapter_server.serving.merging import merged
from adapter_server.serving.verifier import Verifier
from adapter_server.serving.workers import Workers
from adapter_server.tenants.semaphore import TenantSemaphore

_PARALLEL_MERGES = 2


class Mixer:
    """The host caches use this as their `Loader`. It leaves all but mixes to the verifier."""

    def __init__(
        self, checker: Checker, store: Store, workers: Workers, verifier: Verifier
    ) -> None:
        self._checker, self._store = checker, store
        self._workers, self._verifier = workers, verifier
        # A turn lasts while a mix's tensors are in memory.
        self._turns = TenantSemaphore(each=1, total=_PARALLEL_MERGES)
        # Merges have their own threads, so that they never hold up the load of a stored adapter.
        self._threads = ThreadPoolExecutor(_PARALLEL_MERGES, "adapter-mix")
        # The files that `verify` has written, until `load` takes them.
        self._files: dict[str, ExitStack] = {}

    async def verify(self, adapter: Adapter) -> None:
        if not isinstance(adapter, Mix):
            return await self._verifier.verify(adapter)
        in_thread = partial(asyncio.get_running_loop().run_in_executor, self._threads)
        with await self._turns.take(adapter.tenant), refusing_mix(adapter.made_from):
            canonical = await in_thread(merged, adapter.terms, self._store, self._checker)
            await self._checker.check(canonical)
            files = ExitStack()
            await in_thread(files.enter_context, self._store.lend(adapter.digest, canonical))
            self._files[adapter.digest] = files

    async def load(self, adapter: Adapter) -> None:
        if not isinstance(adapter, Mix):
            return await self._verifier.load(adapter)
        try:
            await self._workers.load(adapter)
        except Exception as error:  # vLLM passes a worker's error on as a plain Exception.
            raise UnavailableError("a worker could not load it; see the server's log") from error
        finally:
            await asyncio.to_thread(self._files.pop(adapter.digest).close)

    async def unload(self, adapter: Adapter) -> None:
        await self._verifier.unload(adapter)
