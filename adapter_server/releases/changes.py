"""Adds, releases, hides and removes adapters while the server runs."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

from adapter_commons.admission.threads import FairThreads
from adapter_commons.catalog import releases
from adapter_commons.catalog.comparisons import Comparison
from adapter_commons.catalog.records import Entry, History, Origin, Version
from adapter_commons.catalog.requests import AT_ONCE, Arrival, Author, Update
from adapter_commons.errors import AdapterError, RequestError, naming_adapter, quote
from adapter_commons.identity.adapter import Adapter
from adapter_commons.identity.callers import ANONYMOUS, Caller
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.names import check_name
from adapter_commons.identity.options import NO_OPTIONS, Options
from adapter_commons.sources.source import Source
from adapter_commons.store.folder import StoreFolder
from adapter_server.catalog_copy.follower import Follower
from adapter_server.releases.collector import Collector
from adapter_server.releases.intake import Intake
from adapter_server.releases.reconversions import Reconversions
from adapter_server.serving.checker import Checker
from adapter_server.serving.residency import Residency

logger = logging.getLogger(__name__)
ResultT = TypeVar("ResultT")
# The catalog records this author for a change that names none.
_API = Author(Caller(Origin.API))


@dataclass(frozen=True)
class Adding:
    """Who adds a version, and what becomes of it."""

    author: Author | None = None
    arrival: Arrival = AT_ONCE
    # Where the files came from, if their folder does not tell.
    source: str | None = None
    # See `Version`.
    mark: str | None = None
    is_sealed: bool = False

    @property
    def caller(self) -> Caller:
        return self.author.caller if self.author else ANONYMOUS


PLAINLY = Adding()


class Changes:
    def __init__(
        self,
        folder: StoreFolder,
        checker: Checker,
        residency: Residency,
        follower: Follower,
        collector: Collector,
        reconversions: Reconversions,
    ) -> None:
        self._store, self._catalog, self._checker = folder.store, folder.catalog, checker
        self._residency, self._collector, self._reconversions = residency, collector, reconversions
        self._follower, self._registry = follower, follower.registry
        self.intake = Intake(folder.store, checker, residency, collector)
        # Changes have their own thread, so that a catalog that hangs holds up no load.
        self._catalog_thread = FairThreads(1, "adapter-change")

    def close(self) -> None:
        self.intake.threads.shutdown(wait=False, cancel_futures=True)
        self._catalog_thread.close()

    def check_name(self, name: str) -> None:
        check_name(name)
        if name in self._checker.base.served_names:
            raise AdapterError(f"{name!r} is the base model's name; choose another")

    def check_is_not_transient(self, name: str) -> None:
        if entry := self._registry.entries.get(name):
            entry.check_is_stored()

    async def add(
        self,
        name: str,
        source: Source,
        origin: Origin = Origin.API,
        *,
        options: Options = NO_OPTIONS,
        replace: bool = True,
        before_commit: Callable[[], None] = lambda: None,
        adding: Adding = PLAINLY,
    ) -> Entry:
        """On return the version is on disk. On an error nothing has changed.

        `before_commit` runs in a thread as the last step before, and may raise to call it off.
        """
        self.check_name(name)
        before = self._registry.entries.get(name)
        # Flags and the watched folder give their adapters again at every start.
        is_declared = origin is not Origin.API
        with naming_adapter(name), ExitStack() as kept:
            adapter, holds, place, fingerprint = await self.intake.take(
                source, options, adding.caller.prefix, needs_fingerprint=is_declared
            )
            for part in adapter.stored if is_declared else ():
                kept.enter_context(self._store.hold(part.digest))
            given = fingerprint if is_declared else None
            terms = {"origin": origin, "fingerprint": given, "replace": replace}
            entry = await self._commit(name, adapter, holds, adding, place, before_commit, **terms)
            is_unchanged = is_declared and self._reconversions.served(entry) == before
            if is_declared and self._reconversions.offer(entry, adapter):
                await self._follower.take_in_again(name, entry)
        if is_unchanged:
            return entry
        return await self._added(entry, origin, adding.arrival)

    async def is_served_from(self, name: str, fingerprint: str) -> bool:
        """Whether a flag that gives this fingerprint again would change nothing."""
        history = await self._history(name)
        return bool(history and history.entry and history.fingerprint == fingerprint)

    async def add_made(
        self,
        name: str,
        make: Callable[[], CanonicalAdapter],
        stored: Sequence[Adapter] = (),
        adding: Adding = PLAINLY,
        *,
        is_derived: bool = False,
    ) -> Entry:
        """Like `add`, for what `make` computes in a thread, with parts that the caller holds."""
        basis = self._checker.weights.basis(is_derived=is_derived)
        async with self.intake.turn(adding.caller.prefix):
            canonical = await self.intake.in_thread(make)
            await self._checker.check(canonical)
            adapter, holds = await self.intake.put(canonical, basis, stored)
            del canonical
        entry = await self._commit(name, adapter, holds, adding, "merge")
        return await self._added(entry, Origin.API, adding.arrival)

    async def add_stored(self, name: str, adapter: Adapter, adding: Adding = PLAINLY) -> Entry:
        """Like `add`, for an adapter whose files the caller holds in the store."""
        entry = await self._commit(name, adapter, ExitStack(), adding, "compose")
        return await self._added(entry, Origin.API, adding.arrival)

    async def update(self, model: str, update: Update, author: Author = _API) -> Entry:
        """`model` may name the version that gets the labels."""
        name, pinned, pin = model.partition("@")
        hidden = await self._hidden(name) if update.current else None
        before = hidden or await self.latest(name, author)
        after = releases.updated(before, update, pin if pinned else None)
        is_promoted = update.current or after.shown.number != before.shown.number
        current = {after.current.number} if is_promoted and after.current else set()
        for number in sorted(after.in_service - before.in_service | current):
            await self.check_servable(after.version(number))
        entry = await self._change(author, self._catalog.update, name, update, pin or None)
        shown = update.model_dump_json(exclude_unset=True)
        logger.info("Adapter %s was updated with %s", quote(model), quote(shown))
        await self._follower.take_in(name, entry)
        return entry

    async def rollback(
        self, name: str, number: int | None, author: Author = _API
    ) -> tuple[Entry, bool]:
        """Without a `number` it undoes the last release once, so that a retry is harmless.

        Also returns whether that had been done already.
        """
        entry = await self.latest(name, author)
        if number is None and entry.release.is_rolled_back:
            return entry, True
        target = entry.rollback_target(number)
        await self.check_servable(target)
        entry = await self._change(author, self._catalog.rollback, name, target.number)
        logger.info("Adapter %s was rolled back to version %d", quote(name), target.number)
        await self._follower.take_in(name, entry)
        return entry, False

    async def steer(
        self, name: str, rule: Callable[[Entry], Entry], is_urgent: bool, author: Author
    ) -> Entry:
        """A change that a rollout makes. An urgent one is made even if the disk is full."""
        entry = await self._change(author, self._catalog.steer, name, rule, is_urgent)
        await self._follower.take_in(name, entry)
        return entry

    async def declare(self, name: str, rule: Callable[[History], History], author: Author) -> None:
        """A change that `apply` makes."""
        entry, dropped = await self._change(author, self._catalog.declare, name, rule)
        logger.info("Adapter %s was made to match its declaration", quote(name))
        self._let_go(dropped, "by apply")
        await self._follower.take_in(name, entry)

    async def keep_comparison(self, model: str, found: Comparison, author: Author) -> Entry:
        name, pinned, pin = model.partition("@")
        if not pinned:
            raise RequestError(
                f"a comparison is of one version; name it, as in {quote(f'{name}@2')}"
            )
        await self.latest(name, author)
        entry = await self._change(author, self._catalog.keep_comparison, name, pin, found)
        await self._follower.take_in(name, entry)
        return entry

    async def remove(self, model: str, author: Author = _API) -> tuple[Version, ...]:
        """A name with all its versions, or `name@N` alone, which it returns. Requests run on."""
        name, pinned, pin = model.partition("@")
        if pinned:
            await self.latest(name, author)
            entry, dropped = await self._change(author, self._catalog.retire, name, pin)
        else:
            await self._follower.sync()  # So that it does not queue up for a catalog that is down.
            entry = None
            dropped = await self._change(author, self._catalog.remove, name, Origin.API)
        self._let_go(dropped, "retired" if pinned else "removed")
        await self._follower.take_in(name, entry)
        return dropped

    async def unload(self, name: str, author: Author = _API) -> None:
        """Hides the name, so that it keeps its versions and the next add brings it back."""
        if "@" in name:
            raise RequestError(
                f"{quote(name)} is one version, and only a whole name can be unloaded; leave out "
                "the @ part, or delete the version with DELETE /v1/adapters/NAME@N"
            )
        await self._follower.sync()
        await self._change(author, self._catalog.hide, name, Origin.API)
        logger.info("Adapter %s was unloaded, and keeps its versions", quote(name))
        await self._follower.take_in(name, None)

    async def hide(self, name: str, owner: Origin) -> None:
        """For a name whose flag or watched subfolder is gone. One that the API changed stays."""
        await self._follower.poll()
        if await self.in_catalog(self._catalog.hide, name, owner):
            gone = "flag" if owner is Origin.FLAG else "watched subfolder"
            logger.warning(
                "Adapter %s is no longer served, since its %s is gone. Its versions are kept until "
                "it is removed",
                *(quote(name), gone),
            )
            await self._follower.take_in(name, None)

    async def unhide(self, name: str) -> None:
        """Serves a hidden name again, for a flag whose source cannot be reached."""
        entry = await self._hidden(name)
        if entry and entry.current:
            back = await self.in_catalog(self._catalog.add, name, entry.shown.adapter, entry.owner)
            await self._added(back, entry.owner, AT_ONCE)

    async def in_catalog(
        self, work: Callable[..., ResultT], *args: Any, tenant: str = ""
    ) -> ResultT:
        """`work` waits for at most one change of each other tenant."""
        return await self._catalog_thread.run(tenant, lambda: work(*args))

    async def _change(self, author: Author, work: Callable[..., ResultT], *args: Any) -> ResultT:
        """`work` gets the author as its last argument."""
        return await self.in_catalog(work, *args, author, tenant=author.caller.prefix)

    def _let_go(self, versions: Sequence[Version], how: str) -> None:
        """The registry never had those of a hidden name, so the collector hears of them here."""
        if versions:
            logger.info("Deleted %s (%s)", ", ".join(map(str, versions)), how)
        for version in versions:
            for part in version.adapter.stored:
                self._collector.note(part.digest)

    async def _hidden(self, name: str) -> Entry | None:
        await self._follower.sync()
        if name in self._registry.entries:
            return None
        history = await self._history(name)
        return history.hidden if history else None

    async def _history(self, name: str) -> History | None:
        return (await self.in_catalog(self._catalog.histories, [name])).get(name)

    async def latest(self, name: str, author: Author) -> Entry:
        await self._follower.sync()
        author.check_match(name, self._registry.entries.get(name))
        entry = self._registry.entry(name, author.caller)
        entry.check_is_stored()
        return entry

    async def check_servable(self, version: Version) -> None:
        """A version that this engine could not serve gets no traffic."""
        with naming_adapter(str(version)):
            await self._residency.verifier.check_servable(version.adapter)

    async def _commit(
        self,
        name: str,
        adapter: Adapter,
        holds: ExitStack,
        adding: Adding,
        place: str,
        before_commit: Callable[[], None] = lambda: None,
        **terms: Any,
    ) -> Entry:
        """Warming comes first, so that no request meets a cold load. It may wait for a slot."""
        terms = {"origin": Origin.API, "author": adding.author, "arrival": adding.arrival, **terms}
        terms |= {"mark": adding.mark, "is_sealed": adding.is_sealed}

        def record(holds: ExitStack) -> Entry:
            with holds:
                before_commit()
                return self._catalog.add(name, adapter, source=adding.source or place, **terms)

        with holds:
            if adding.arrival.warm:
                await self._residency.warm(adapter, adding.caller.prefix)
            entry = await self.in_catalog(record, holds.pop_all(), tenant=adding.caller.prefix)
        self._let_go(entry.dropped, "pushed out by --keep-versions")
        return entry

    async def _added(self, entry: Entry, origin: Origin, arrival: Arrival) -> Entry:
        now = entry.shown if arrival.activate else entry.versions[-1]
        state = "is at" if arrival.activate else "has staged"
        what = (quote(now.name), state, now.number, now.adapter.kind.label, now.adapter.digest)
        # Start-up lists the adapters of flags anyway.
        if origin is not Origin.FLAG or now.number > 1:
            logger.info("Adapter %s %s version %d (%s %.12s, added by %s)", *what, origin)
        await self._follower.take_in(now.name, entry)
        if arrival.warm:
            model = now.name if arrival.activate else str(now)
            self._residency.demand.note(model, (now,), has_run=False)
        return entry
