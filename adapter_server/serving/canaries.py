"""Counts the requests that splits have drawn, and adds the counts to those of the whole fleet."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import log
from statistics import fmean

from adapter_commons.catalog.figures import Figures
from adapter_commons.catalog.records import Version
from adapter_commons.catalog.tallies import Cell, Measure, Sums, Tally, added_up
from adapter_server.log import Incidents
from adapter_server.serving.records import Draw, Fault, FinishedRequest

logger = logging.getLogger(__name__)
_WRITE_SECONDS, _CLOSING_SECONDS = 2, 3


def minute_of(seconds: float) -> int:
    return int(seconds // 60)


def cell_of(version: Version, draw: Draw, arrived_at: float) -> Cell:
    split = draw.splits.get(version.name, 0)
    return Cell(version.name, version.number, split, draw.group, minute_of(arrived_at))


def tally_of(request: FinishedRequest) -> Tally:
    """A request is one observation, however many prompts it has."""
    found: dict[Measure, float | None] = {Measure.MISTAKES: request.fault is Fault.MISTAKE}
    if request.fault is not Fault.MISTAKE:
        found[Measure.FAILURES] = request.fault is Fault.FAILURE
    if not request.fault:
        found[Measure.UNFINISHED] = request.is_unfinished
        found[Measure.CUT_OFF] = request.is_cut_off
        # The version with the smaller share would wait for a slot more often, only for that reason.
        for measure, seconds in (
            (
                Measure.FIRST_TOKEN,
                [(run.first_token_s or 0) - run.waited_s for run in request.runs],
            ),
            (Measure.PER_TOKEN, [run.per_token_s or 0 for run in request.runs]),
        ):
            logs = [log(each) for each in seconds if each > 0]
            found[measure] = fmean(logs) if logs else None
    return {measure: Sums.of(float(x)) for measure, x in found.items() if x is not None}


class Canaries:
    """Counts that cannot be written are dropped. All versions lose the same stretch of time."""

    def __init__(self, figures: Figures) -> None:
        self._figures = figures
        self._unwritten: dict[Cell, Tally] = {}
        self._thread = ThreadPoolExecutor(1, "adapter-figures")
        self._incidents = Incidents(logger)

    def count(self, request: FinishedRequest) -> None:
        # Counting tokens says nothing of a version.
        is_telling = request.runs or request.fault or request.is_unfinished
        for version in request.versions if is_telling else ():
            if (cell := cell_of(version, request.draw, request.arrived_at)).split:
                self._unwritten[cell] = added_up(self._unwritten.get(cell, {}), tally_of(request))

    async def write(self) -> None:
        """On return, the catalog has what was counted here before the call."""
        due, self._unwritten = self._unwritten, {}
        await asyncio.shield(asyncio.wrap_future(self._thread.submit(self._add, due)))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_WRITE_SECONDS)
            await self.write()

    async def close(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.write(), _CLOSING_SECONDS)
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _add(self, due: dict[Cell, Tally]) -> None:
        try:
            if due:
                self._figures.add(due, minute_of(time.time()))
        except Exception as error:
            self._incidents.report(f"Some requests are missing from the splits' figures: {error}")
