"""Makes the drafts that `apply` takes its new versions from, and tells the marks of sources."""

import asyncio
import logging
from collections.abc import Collection
from functools import partial

from adapter_commons.catalog.drafts import Draft, Drafts
from adapter_commons.errors import AdapterError, StorageError, naming_adapter
from adapter_commons.identity.callers import Caller
from adapter_commons.identity.options import Options
from adapter_commons.sources.downloads import source_mark
from adapter_commons.sources.source import Source
from adapter_server.releases.changes import Changes
from adapter_server.releases.collector import Collector
from adapter_server.replies import DraftInfo
from adapter_server.serving.checker import Checker

logger = logging.getLogger(__name__)
_EXPIRY_TICK_SECONDS = 600


class Drafting:
    def __init__(
        self, drafts: Drafts, changes: Changes, checker: Checker, collector: Collector
    ) -> None:
        self._drafts, self._changes, self._intake = drafts, changes, changes.intake
        self._checker, self._collector = checker, collector

    async def mark(self, name: str, source: Source, options: Options) -> str:
        with naming_adapter(name):
            return await self._intake.in_thread(partial(source_mark, source, options))

    async def make(
        self, name: str, source: Source, options: Options, caller: Caller, *, is_upload: bool
    ) -> DraftInfo:
        """It passes all the checks of an add."""
        mark = await self.mark(name, source, options)
        with naming_adapter(name):
            adapter, holds, place, _ = await self._intake.take(source, options, caller.prefix)
        with holds:
            if not is_upload and await self.mark(name, source, options) != mark:
                with naming_adapter(name):
                    raise AdapterError("its files changed while they were read; try again")
            draft = Draft(adapter, "upload" if is_upload else place)
            put = partial(self._drafts.put, name, mark, draft, caller)
            self._let_go(await self._changes.in_catalog(put, tenant=caller.prefix))
        warnings = [*adapter.warnings, *self._checker.weights.warnings(adapter)]
        return DraftInfo(mark=mark, digest=adapter.digest, warnings=warnings)

    async def discard(self, marks: Collection[str], caller: Caller) -> None:
        discard = partial(self._drafts.discard, caller.prefix, marks)
        self._let_go(await self._changes.in_catalog(discard, tenant=caller.prefix))

    async def run(self) -> None:
        """Deletes the drafts that no `apply` has used, until it is cancelled."""
        while True:
            await asyncio.sleep(_EXPIRY_TICK_SECONDS)
            try:
                self._let_go(await self._changes.in_catalog(self._drafts.expire))
            except StorageError as error:
                logger.warning("Old drafts cannot be deleted yet: %s", error)

    def _let_go(self, digests: Collection[str]) -> None:
        for digest in digests:
            self._collector.note(digest)
