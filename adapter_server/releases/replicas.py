"""Tells the other replicas how far this one is, and finds out the same of them."""

import asyncio
import logging
import socket
import time
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any

from adapter_commons.catalog.roster import LIVE_SECONDS, Roster
from adapter_commons.errors import StorageError
from adapter_commons.identity.callers import Caller
from adapter_server.catalog_copy.follower import Follower
from adapter_server.log import Incidents
from adapter_server.releases.transients import Transients
from adapter_server.replies import EngineState, ReplicaInfo, ReplicaList
from adapter_server.serving.residency import Residency

logger = logging.getLogger(__name__)

_TICK_SECONDS, _REPORT_SECONDS, _LEAVING_SECONDS = 0.2, LIVE_SECONDS / 3, 3


class Replicas:
    def __init__(
        self,
        roster: Roster,
        follower: Follower,
        residency: Residency,
        transients: Transients,
        engine: Callable[[], EngineState],
        leaving: Callable[[], list[str]] = list,
    ) -> None:
        """`leaving` gives the prefixes whose revoked keys have usage that is not stored yet."""
        self._roster, self._follower, self._residency = roster, follower, residency
        self._transients, self._engine, self._leaving = transients, engine, leaving
        self._id, self._started_at = uuid.uuid4().hex[:12], int(time.time())
        self._thread = ThreadPoolExecutor(1, "adapter-roster")
        self._incidents = Incidents(logger)

    @asynccontextmanager
    async def reporting(self) -> AsyncIterator[None]:
        """The replica is on the roster before it serves, so that nobody who waits can miss it."""
        await self._write(self._report())
        await self._follower.try_poll()
        task = asyncio.create_task(self._keep_reporting())
        try:
            yield
        finally:
            task.cancel()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._write(None), _LEAVING_SECONDS)
            self._thread.shutdown(wait=False, cancel_futures=True)

    async def listed(self, wait_seconds: float, caller: Caller) -> ReplicaList:
        """Returns once all replicas have the changes from before this call, or the time is up."""
        await self._follower.sync()
        wanted, deadline = self._follower.position, time.monotonic() + wait_seconds
        while True:
            data = [
                ReplicaInfo(
                    id=id,
                    seconds_since_seen=age,
                    has_all_changes=_has_reached(report, wanted),
                    **(_for_key(report, caller) if caller.key else report),
                )
                for id, (age, report) in (await self._reports()).items()
            ]
            in_sync = all(replica.has_all_changes for replica in data)
            if in_sync or time.monotonic() >= deadline:
                return ReplicaList(data=data, in_sync=in_sync)
            await asyncio.sleep(_TICK_SECONDS)

    async def not_done_with(self, prefix: str) -> list[str]:
        """The live replicas that lack a change, or that may yet count a revoked key's request."""
        await self._follower.sync()
        wanted = self._follower.position
        return [
            id
            for id, (_, report) in (await self._reports()).items()
            if not _has_reached(report, wanted)
            or any(each.startswith(prefix) for each in report.get("leaving", ()))
        ]

    async def _reports(self) -> dict[str, tuple[int, dict[str, Any]]]:
        """This replica's comes first."""
        found = await asyncio.to_thread(self._roster.read)
        stored = found.pop(self._id, None)
        # A purge must not leave an old report behind.
        if stored and not _has_reached(stored[1], self._follower.position):
            await self._write(self._report())
        return {self._id: (0, self._report())} | found

    def _report(self) -> dict[str, Any]:
        residency = self._residency
        return {
            "position": self._follower.position,
            "host": socket.gethostname(),
            "started_at": self._started_at,
            "engine": self._engine(),
            "resident": residency.demand.resident(residency.is_loaded),
            "resident_alone": residency.demand.resident_alone(residency.is_loaded),
            "transient": self._transients.names,
            "leaving": self._leaving(),
        }

    async def _keep_reporting(self) -> None:
        reported, due = None, 0.0
        while True:
            state = (self._follower.position, self._leaving())
            if reported != state or time.monotonic() > due:
                reported, due = state, time.monotonic() + _REPORT_SECONDS
                await self._write(self._report())
            await asyncio.sleep(_TICK_SECONDS)

    async def _write(self, report: dict[str, Any] | None) -> None:
        loop = asyncio.get_running_loop()
        try:
            await loop.run_in_executor(self._thread, self._roster.write, self._id, report)
        except StorageError as error:
            self._incidents.report(f"This replica cannot say that it is live: {error}")


def _has_reached(report: dict[str, Any], position: tuple[int, int]) -> bool:
    return all(map(int.__ge__, report["position"], position))


def _for_key(report: dict[str, Any], caller: Caller) -> dict[str, Any]:
    """A scoped key learns only of its own names."""

    def own(models: list[str]) -> list[str]:
        return [model for model in models if all(map(caller.sees, model.split("+")))]

    resident, transient = own(report.get("resident_alone", [])), own(report["transient"])
    return report | {"host": None, "resident": resident, "transient": transient}
