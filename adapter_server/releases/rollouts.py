"""Starts, advances and stops rollouts.

Only a caller advances one, so a command that was killed promotes nothing. Every replica guards
them all, so a version that is worse loses its traffic even then.
"""

import asyncio
import logging
import time
from collections.abc import Callable

from adapter_commons.catalog import rollouts
from adapter_commons.catalog.plans import Plan, Rollout, Stage
from adapter_commons.catalog.records import Entry
from adapter_commons.catalog.requests import Author
from adapter_commons.errors import ConflictError, quote
from adapter_commons.identity.callers import SERVER
from adapter_server.catalog_copy.registry import Registry
from adapter_server.log import Incidents
from adapter_server.releases.changes import Changes
from adapter_server.releases.evidence import Move
from adapter_server.releases.figures import FleetFigures, finding_on

logger = logging.getLogger(__name__)
_GUARD_SECONDS = 2
_ENDS = {Move.WORSE: Stage.WORSE, Move.TIME_OUT: Stage.TIMED_OUT}


class Rollouts:
    def __init__(self, changes: Changes, registry: Registry, figures: FleetFigures) -> None:
        self._changes, self._registry, self._figures = changes, registry, figures
        self._incidents = Incidents(logger)

    async def start(self, name: str, plan: Plan, author: Author) -> Entry:
        def start(entry: Entry) -> Entry:
            return rollouts.started(entry, plan, author.caller.name, time.time())

        entry = await self._changes.latest(name, author)
        start(entry)
        await self._changes.check_servable(entry.version(plan.version))
        return await self._steer(name, start, author)

    async def advance(self, name: str, id: int, author: Author) -> Entry:
        """Takes the next step, if the evidence allows it. A repeat is harmless."""
        entry = await self._changes.latest(name, author)
        rollout = _named(entry, id)
        entry, move = await self._guarded(entry, author.caller.prefix)
        if move is not Move.ADVANCE:
            return entry
        await self._changes.check_servable(entry.version(rollout.plan.version))
        return await self._steer(name, lambda e: rollouts.advanced(e, rollout, time.time()), author)

    async def stop(self, name: str, id: int | None, author: Author) -> Entry:
        """With None, it stops whichever is running. A repeat is harmless."""
        entry = await self._changes.latest(name, author)
        reason = f"{author.caller.name} has stopped it"
        return await self._give_back(name, _named(entry, id), Stage.STOPPED, reason, author)

    async def guard(self) -> None:
        """Runs until it is cancelled."""
        while True:
            await asyncio.sleep(_GUARD_SECONDS)
            for name in sorted(self._registry.rolling_out):
                try:
                    if entry := self._registry.entries.get(name):
                        await self._guarded(entry, SERVER.name)
                except Exception as error:
                    self._incidents.report(f"Rollouts cannot be judged just now: {error}")

    async def _guarded(self, entry: Entry, reader: str) -> tuple[Entry, Move]:
        if not (rollout := entry.release.running_rollout):
            return entry, Move.WAIT
        finding = finding_on(entry, await self._figures.window(entry, reader))
        assert finding
        if state := _ENDS.get(finding.move):
            why = (state, finding.reason)
            entry = await self._give_back(entry.name, rollout, *why, Author(SERVER))
        return entry, finding.move

    async def _give_back(
        self, name: str, seen: Rollout, state: Stage, reason: str, author: Author
    ) -> Entry:
        def give_back(entry: Entry) -> Entry:
            # The next step has a clock of its own.
            if state is Stage.TIMED_OUT and entry.release.rollout != seen:
                return entry
            return rollouts.given_back(entry, seen.id, state, reason, time.time())

        return await self._steer(name, give_back, author, is_urgent=True)

    async def _steer(
        self, name: str, rule: Callable[[Entry], Entry], author: Author, *, is_urgent: bool = False
    ) -> Entry:
        entry = await self._changes.steer(name, rule, is_urgent, author)
        if rollout := entry.release.rollout:
            what = f"{quote(name)}@{rollout.plan.version}", rollout.state
            logger.info("The rollout of %s is %s: %s", *what, rollout.reason or f"{rollout.share}%")
        return entry


def _named(entry: Entry, id: int | None) -> Rollout:
    if not (rollout := entry.release.rollout):
        raise ConflictError(f"{quote(entry.name)} has no rollout; start one")
    if id not in (None, rollout.id):
        raise ConflictError(
            f"{rollout.started_by} has started another rollout of {quote(entry.name)}, and nothing "
            "was done"
        )
    return rollout
