"""Reads the fleet's figures, and turns their sums into rates and times."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from math import exp

from adapter_commons.admission.threads import FairThreads
from adapter_commons.catalog.figures import Figures, Window
from adapter_commons.catalog.records import Entry
from adapter_commons.catalog.tallies import Measure, Sums, Tally, added_up
from adapter_commons.errors import StorageError
from adapter_commons.identity.callers import Caller
from adapter_server.releases.evidence import Finding, Step, judge
from adapter_server.replies import AdapterInfo, Period, Scores, Timeline, VersionFigures
from adapter_server.serving.canaries import Canaries

_PARALLEL_READS = 2
_PATIENCE_SECONDS = 1.5


class FleetFigures:
    def __init__(self, figures: Figures, canaries: Canaries) -> None:
        self._figures, self._canaries = figures, canaries
        self._threads = FairThreads(_PARALLEL_READS, "adapter-figures")

    def close(self) -> None:
        self._threads.close()

    async def window(self, entry: Entry, reader: str) -> Window:
        """Of the name's split, or else of its last one. Each `reader` has one read at a time."""
        await self._canaries.write()
        split, rollout = entry.release.split, entry.release.running_rollout
        splits = (rollout.id if rollout else split, split) if entry.release.traffic else None
        return await self._threads.run(reader, partial(self._figures.window, entry.name, splits))

    async def add_to(self, info: AdapterInfo, entry: Entry, caller: Caller) -> None:
        """The description stays as it is unless the catalog answers soon."""
        with suppress(StorageError, TimeoutError):
            window = await asyncio.wait_for(self.window(entry, caller.prefix), _PATIENCE_SECONDS)
            for version in info.versions:
                number = version.version
                version.feedback = _scores(window.feedback.get(number, Sums()))
                if number in window.groups or number in entry.release.traffic:
                    version.figures = _described(added_up(*window.groups.get(number, ())))
            if finding := finding_on(entry, window):
                info.waiting_for = finding.reason or "its command to go on"

    async def over_time(self, name: str, caller: Caller) -> Timeline:
        read = partial(self._figures.over_time, name)
        minutes, found = await self._threads.run(caller.prefix, read)
        data = [
            Period(time=60 * minute, version=number, **dict(_described(tally)))
            for (minute, number), tally in found.items()
        ]
        return Timeline(period_seconds=60 * minutes, data=data)


def finding_on(entry: Entry, window: Window) -> Finding | None:
    """None unless the name has a running rollout."""
    if not (rollout := entry.release.running_rollout):
        return None
    numbers = (rollout.incumbent, rollout.plan.version)
    *earlier, present = (
        Step(*(groups.get(at, ()) for at in numbers)) for groups in (*window.earlier, window.groups)
    )
    return judge(rollout, present, time.time(), earlier)


def _described(tally: Tally) -> VersionFigures:
    first, later = (tally[measure].mean for measure in (Measure.FIRST_TOKEN, Measure.PER_TOKEN))
    return VersionFigures(
        requests=round(tally[Measure.MISTAKES].size),
        mistakes=round(tally[Measure.MISTAKES].total),
        failures=round(tally[Measure.FAILURES].total),
        unfinished=round(tally[Measure.UNFINISHED].total),
        cut_off_rate=tally[Measure.CUT_OFF].mean,
        first_token_ms=None if first is None else round(1000 * exp(first), 2),
        per_token_ms=None if later is None else round(1000 * exp(later), 2),
        feedback=_scores(tally[Measure.FEEDBACK]),
    )


def _scores(sums: Sums) -> Scores:
    return Scores(count=round(sums.size), mean=sums.mean)
