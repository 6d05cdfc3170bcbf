"""Makes the zips that exports download, and bounds the disk and memory that they take."""

import asyncio
import shutil
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from adapter_commons.catalog.records import Version
from adapter_commons.errors import BusyError, writing_to_disk
from adapter_commons.identity.callers import Caller
from adapter_commons.sources.archives import write_zip
from adapter_server.releases.export import Exporter
from adapter_server.replies import Part
from adapter_server.tenants.semaphore import TenantSemaphore

# For each tenant: the zips that may lie on disk, and the exports that may run or wait.
MAX_ON_DISK, MAX_ASKED = 2, 16


class Archives:
    def __init__(self, exporter: Exporter) -> None:
        self._exporter = exporter
        self._asked: Counter[str] = Counter()
        self._on_disk = TenantSemaphore(each=MAX_ON_DISK)
        # Making one may hold whole embedding tables in memory.
        self._making = TenantSemaphore(each=1, total=2)

    async def make(
        self, model: str, part: Part | None, caller: Caller, stack: ExitStack
    ) -> tuple[Version, Path]:
        """The zip stays, and counts as the tenant's, until `stack` is closed."""
        tenant = caller.prefix
        if self._asked[tenant] >= MAX_ASKED:
            raise BusyError(
                f"{MAX_ASKED} exports of yours are under way; read them to their end, and try again"
            )
        self._asked[tenant] += 1
        stack.callback(self._asked.subtract, [tenant])
        stack.enter_context(await self._on_disk.take(tenant))
        scratch = stack.enter_context(self._exporter.store.scratch())
        with await self._making.take(tenant):
            version = await self._exporter.export(model, scratch / "files", part, caller)
            return version, await asyncio.to_thread(_zip_instead, scratch / "files")


def _zip_instead(folder: Path) -> Path:
    with writing_to_disk():
        archive = write_zip(folder, folder.with_suffix(".zip"))
        shutil.rmtree(folder)
    return archive
