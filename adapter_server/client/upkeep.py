"""The methods of `Client` that back up, restore, check and purge."""

import csv
import os
import re
import time
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path

from adapter_commons.catalog.reports import Belongings, UsageRow
from adapter_commons.errors import RequestError, quote
from adapter_commons.upkeep.backup_file import save_backup
from adapter_commons.upkeep.reports import Backup, Mending, Restoration, StoreCheck
from adapter_server.client.api import Connection
from adapter_server.replies import Purge

Place = str | PathLike[str]


class PurgeReport(Purge):
    usage: list[UsageRow]
    # None if there was no usage.
    usage_path: str | None


class Upkeep:
    _server: Connection

    def backup(self, path: Place) -> Backup:
        """Writes a new file, or a dated one if `path` is a folder. Look at its `lacking`."""

        def chunks() -> Iterator[bytes]:
            with self._server.stream("GET", "/v1/backup") as reply:
                yield from reply.iter_bytes()

        return save_backup(chunks(), path)

    @staticmethod
    def restore(path: Place, store: Place, catalog: str | None = None) -> Restoration:
        """Makes a new store: a folder, or an `s3://` URL with its `catalog`. It asks no server."""
        check_can_open_stores()
        from adapter_commons.upkeep.restoring import restore

        return restore(path, os.fspath(store), catalog)

    @staticmethod
    def mend(path: Place, store: Place, catalog: str | None = None) -> Mending:
        """Puts a store's missing and damaged files back from a backup. It asks no server."""
        check_can_open_stores()
        from adapter_commons.upkeep.restoring import mend

        return mend(path, os.fspath(store), catalog)

    def check_store(self) -> StoreCheck:
        """The store is sound if it has no `findings`."""
        pages = [StoreCheck(**self._server.call("GET", "/v1/store-check"))]
        while after := pages[-1].next:
            page = self._server.call("GET", "/v1/store-check", params={"after": after})
            pages.append(StoreCheck(**page))
        findings = [finding for page in pages for finding in page.findings]
        return StoreCheck(checked=sum(page.checked for page in pages), findings=findings)

    def plan_purge(self, prefix: str) -> Belongings:
        """What `purge` would delete."""
        return Belongings(**self._server.call("GET", "/v1/purge", params={"prefix": prefix}))

    def purge(self, prefix: str, usage_path: Place | None = None) -> PurgeReport:
        """Revokes the tenant's keys, writes its usage to a new CSV file, and deletes it all."""
        name = re.sub(r"[/:]", "-", prefix) + time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        file = Path(usage_path or f"usage-{name}.csv").expanduser()
        self.plan_purge(prefix)
        # Nothing is revoked unless the file can be made.
        _write_usage([], file)
        file.unlink()
        self._server.call("POST", "/v1/purge", json={"prefix": prefix})
        rows = self._server.pages("/v1/usage", {"under": prefix}, lambda r: {"offset": len(r)})
        usage = [UsageRow(**row) for row in rows]
        if is_written := bool(usage or usage_path):
            _write_usage(usage, file)
        done = self._server.call("DELETE", "/v1/purge", params={"prefix": prefix})
        return PurgeReport(**done, usage=usage, usage_path=str(file) if is_written else None)


def check_can_open_stores() -> None:
    if os.name != "posix":
        raise RequestError("Windows cannot open a store; run this where the server runs")


def _write_usage(rows: Sequence[UsageRow], file: Path) -> None:
    try:
        with file.open("x", newline="", encoding="utf-8") as stream:
            writer = csv.DictWriter(stream, UsageRow.model_fields)
            writer.writeheader()
            writer.writerows(row.model_dump() for row in rows)
            stream.flush()
            os.fsync(stream.fileno())
    except OSError as error:
        raise RequestError(
            f"the usage cannot be written to {quote(str(file))} ({error.strerror}), and nothing "
            "was deleted; give a new file"
        ) from error
