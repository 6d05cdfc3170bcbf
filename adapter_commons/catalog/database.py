"""Reads and changes the catalog. A change is one transaction, on disk when it returns."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import Connection, func, select, true

from adapter_commons.catalog import (
    copies,
    drafts,
    entries,
    events,
    histories,
    purges,
    quota,
    releases,
    removals,
    rollouts,
    survey,
    upgrades,
)
from adapter_commons.catalog.admin_keys import AdminKeys
from adapter_commons.catalog.comparisons import Comparison
from adapter_commons.catalog.connections import Database, Postgres, Sqlite
from adapter_commons.catalog.drafts import Drafts
from adapter_commons.catalog.erasure import Erasure
from adapter_commons.catalog.events import Events
from adapter_commons.catalog.figures import Figures
from adapter_commons.catalog.keys import Keys, check_is_valid
from adapter_commons.catalog.prefixes import is_under
from adapter_commons.catalog.quota import Holdings, TenantQuotas
from adapter_commons.catalog.records import Entry, History, Origin, Version
from adapter_commons.catalog.reports import Action
from adapter_commons.catalog.requests import AT_ONCE, Arrival, Author, Update
from adapter_commons.catalog.roster import Roster
from adapter_commons.catalog.schema import forgotten, names, versions
from adapter_commons.catalog.schema import purges as purged
from adapter_commons.catalog.starts import Starts
from adapter_commons.catalog.totals import Totals
from adapter_commons.catalog.verdicts import Verdicts
from adapter_commons.errors import NotFoundError, RequestError, quote
from adapter_commons.identity.adapter import UNKNOWN, Adapter
from adapter_commons.identity.callers import Caller
from adapter_commons.identity.names import is_name

# These free room or end a service, so they are made even if the disk is full.
_URGENT = (Action.REMOVE, Action.RETIRE, Action.HIDE)


class _Outcome(NamedTuple):
    history: History
    dropped: tuple[Version, ...] = ()
    is_made: bool = True

    def entry(self, name: str) -> Entry:
        return replace(_existing(name, self.history), dropped=self.dropped)


class Catalog:
    """Its methods block, and may be called from any thread or process."""

    def __init__(self, file: Path | Postgres, keep_versions: int) -> None:
        self.keep_versions = keep_versions
        database: Database = file if isinstance(file, Postgres) else Sqlite(file)
        self.database, self._has_bucket = database, isinstance(file, Postgres)
        self.events, self.keys, self.totals = Events(database), Keys(database), Totals(database)
        self.roster, self.verdicts = Roster(database), Verdicts(database)
        self.starts, self.figures = Starts(database), Figures(database)
        self.admin_keys, self.quotas = AdminKeys(database), TenantQuotas(database)
        self.drafts = Drafts(database, keep_versions, has_bucket=self._has_bucket)
        self.erasure = Erasure(database, self._has_bucket)

    def migrate(self, *, may_create: bool, may_upgrade: bool) -> None:
        """Bring the schema to this release's, in one transaction."""
        upgrade = partial(upgrades.upgrade, may_create=may_create, may_upgrade=may_upgrade)
        self.database.urgently(upgrade, long=True)
        if isinstance(self.database, Sqlite):
            self.database.prepare()

    def close(self) -> None:
        self.database.engine.dispose()

    def changes(self, since: int = 0) -> tuple[int, dict[str, Entry | None]]:
        """The newest revision, and the names changed after `since`: None for a removed one."""
        with upgrades.reading(self.database) as db:
            if (revision := histories.newest_revision(db)) <= since:
                return revision, {}
        with upgrades.reading(self.database, long=True) as db:
            revision = histories.newest_revision(db)
            changed = histories.read_all(db, names.c.revision > since)
        return revision, {name: history.entry for name, history in changed.items()}

    def has_forgotten(self, since: int) -> bool:
        """Whether `changes` may lack a name that was removed after the revision `since`."""
        with upgrades.reading(self.database) as db:
            return removals.newest_forgotten(db) > since

    def purged(self, since: int) -> purges.Purged:
        """`changes` lacks the names of the prefixes that were purged after that revision."""
        with upgrades.reading(self.database) as db:
            return purges.after(db, since)

    def adopt_floors(self, other: "Catalog") -> None:
        """Takes over the version numbers that another catalog's forgotten names have used up."""
        with upgrades.reading(other.database) as db:
            floors, hashed = (db.execute(select(table)).all() for table in (forgotten, purged))
        with upgrades.changing(self.database) as db:
            # The revision is 0, since no replica here needs to hear of those removals.
            for floor in floors:
                removals.raise_floor(db, floor.prefix, floor.last_version, 0)
            for floor in hashed:
                purges.record(db, floor.prefix_hash, floor.last_version, 0)

    def glance(self, most: int) -> tuple[int, int]:
        """The newest revision, and the number of versions, counted up to `most`."""
        some = select(versions.c.number).limit(most).subquery()
        with upgrades.reading(self.database) as db:
            count = db.scalar(select(func.count()).select_from(some))
            return histories.newest_revision(db), count or 0

    def entries(self) -> entries.Entries:
        """All names that are served."""
        with upgrades.reading(self.database, long=True) as db:
            return entries.read(db)

    def survey(self) -> survey.Survey:
        with upgrades.reading(self.database, long=True) as db:
            return survey.read(db)

    def histories(self, only: Collection[str] | None = None) -> dict[str, History]:
        chosen = true() if only is None else names.c.name.in_(list(filter(is_name, only)))
        with upgrades.reading(self.database, long=only is None) as db:
            return histories.read_all(db, chosen)

    def histories_under(self, prefix: str) -> dict[str, History]:
        with upgrades.reading(self.database, long=True) as db:
            return histories.read_all(db, is_under(db, names.c.name, prefix))

    def declared_names(self) -> set[str]:
        with upgrades.reading(self.database, long=True) as db:
            return set(db.scalars(histories.DECLARED))

    def history_without_row(self, name: str) -> History:
        with upgrades.reading(self.database) as db:
            return removals.history_without_row(db, name)

    def check_growth(self, caller: Caller, by_name: dict[str, Holdings]) -> None:
        with upgrades.reading(self.database) as db:
            quota.check_growth(db, caller, by_name)

    def hidden(self, prefix: str = "") -> dict[str, Entry]:
        with upgrades.reading(self.database, long=True) as db:
            is_own = is_under(db, names.c.name, prefix)
            found = histories.read_all(db, names.c.hidden_version.is_not(None) & is_own)
        return {name: history.hidden for name, history in found.items() if history.hidden}

    def is_referenced(self, digest: str) -> bool:
        with upgrades.reading(self.database) as db:
            return copies.is_referenced(db, digest)

    def add(
        self,
        name: str,
        adapter: Adapter,
        origin: Origin,
        fingerprint: str | None = None,
        *,
        replace: bool = True,
        author: Author | None = None,
        arrival: Arrival = AT_ONCE,
        **facts: Any,
    ) -> Entry:
        """Add a version, unless the current one has that content, or for staging the newest.

        A flag or a watched folder gives a `fingerprint`. If that is the one it gave last time,
        nothing changes, so that later changes through the API stand. A hidden name comes back with
        its versions. `facts` are more fields of the `Version`.
        """
        author = author or Author(Caller(origin))
        first_weights = self.starts.first() or UNKNOWN

        def added(history: History) -> History:
            if history.entry and not replace:
                raise RequestError(f"{quote(name)} exists; set load_inplace to replace it")
            number, now, actor = history.last_version + 1, int(time.time()), author.caller.name
            new = Version(name, number, adapter, origin, now, added_by=actor, **facts)
            return releases.added(
                history, new, fingerprint, arrival, self.keep_versions, first_weights
            )

        action = Action.ADD if arrival.activate else Action.STAGE
        return self._change(name, author, action, added).entry(name)

    def rollback(self, name: str, number: int | None, author: Author | None = None) -> Entry:
        done = self._edit(name, author, Action.ROLLBACK, lambda e: releases.rolled_back(e, number))
        return done.entry(name)

    def update(self, name: str, update: Update, pin: str | None, author: Author | None) -> Entry:
        """A promotion brings a hidden name back."""
        action = Action.PROMOTE if update.current else Action.UPDATE
        done = self._edit(name, author, action, lambda entry: releases.updated(entry, update, pin))
        return done.entry(name)

    def steer(
        self, name: str, rule: Callable[[Entry], Entry], is_urgent: bool, author: Author
    ) -> Entry:
        """Applies one of the rules of `rollouts.py`."""
        return self._edit(name, author, Action.ROLLOUT, rule, is_urgent=is_urgent).entry(name)

    def declare(
        self, name: str, rule: Callable[[History], History], author: Author
    ) -> tuple[Entry | None, tuple[Version, ...]]:
        """Applies the rule of `declarations.py`. Returns the entry, and the versions that went."""
        done = self._change(name, author, Action.APPLY, rule)
        return done.history.entry, done.dropped

    def keep_comparison(self, name: str, pin: str, found: Comparison, author: Author) -> Entry:
        """No request is answered otherwise for it, so the name keeps its ETag and its owner."""

        def compared(history: History) -> History:
            entry = _existing(name, history)
            own = entry.version(pin)
            entry = entry.with_versions(lambda v: replace(v, comparison=found) if v is own else v)
            return replace(history, entry=entry)

        return self._change(name, author, Action.UPDATE, compared).entry(name)

    def retire(
        self, name: str, pin: str, author: Author | None = None
    ) -> tuple[Entry | None, tuple[Version, ...]]:
        """Returns what is left of the name, and the version that is gone."""
        done = self._edit(name, author, Action.RETIRE, lambda entry: releases.retired(entry, pin))
        return done.history.entry, done.dropped

    def remove(
        self, name: str, origin: Origin, author: Author | None = None
    ) -> tuple[Version, ...]:
        """Remove all versions, hidden or not. Only the API removes a name that it does not own."""

        def removed(history: History) -> History | None:
            if origin is Origin.API and not history.kept:
                raise _unknown(name)
            if history.kept and origin in (Origin.API, history.kept.owner):
                return replace(history, entry=None, hidden=None, fingerprint=None)
            return None

        return self._change(name, author or Author(Caller(origin)), Action.REMOVE, removed).dropped

    def hide(self, name: str, origin: Origin, author: Author | None = None) -> bool:
        """Stop serving a name, and keep its versions. Only the API hides another owner's."""

        def hidden(history: History) -> History | None:
            if origin is Origin.API and not history.entry:
                raise _unknown(name)
            if history.entry and origin in (Origin.API, history.entry.owner):
                return replace(history, entry=None, hidden=history.entry)
            return None

        return self._change(name, author or Author(Caller(origin)), Action.HIDE, hidden).is_made

    def adopt(self, name: str, history: History) -> None:
        """Take over a name that is new here from another catalog."""
        with upgrades.changing(self.database) as db:
            if histories.read(db, name):
                raise RequestError(f"{quote(name)} was added here meanwhile; try again")
            histories.write(db, name, None, history, has_bucket=self._has_bucket)

    def _edit(
        self,
        name: str,
        by: Author | None,
        action: Action,
        edit: Callable[[Entry], Entry | None],
        *,
        is_urgent: bool = False,
    ) -> _Outcome:
        def edited(history: History) -> History:
            if action is Action.PROMOTE:
                history = replace(history, entry=history.kept, hidden=None)
            entry = edit(_existing(name, history))
            return replace(history, entry=entry and replace(entry, owner=Origin.API))

        author = by or Author(Caller(Origin.API))
        return self._change(name, author, action, edited, is_urgent=is_urgent)

    def _change(
        self,
        name: str,
        author: Author,
        action: Action,
        make: Callable[[History], History | None],
        *,
        is_urgent: bool = False,
    ) -> _Outcome:
        """Every change of a name. If `make` gives None, nothing is written."""
        caller = author.caller

        def change(db: Connection) -> _Outcome:
            check_is_valid(db, caller)
            stored = histories.read(db, name)
            before = stored or removals.history_without_row(db, name)
            author.check_match(name, before.kept)
            if before.kept and before.kept.release.shared:
                caller.check_may_touch_shared(name)
            if (after := make(before)) is None:
                return _Outcome(before, is_made=False)
            if action is Action.APPLY:
                drafts.require(db, before.kept, after.kept)
            after = rollouts.settled(before, after, caller.name, time.time())
            quota.check_growth(db, caller, {name: quota.growth(before.kept, after.kept)})
            old = before.kept if action is Action.REMOVE else before.entry
            states = events.state(old, after.entry), events.state(after.entry, old)
            if states[0] != states[1]:
                events.record(db, caller, action, name, *states)
                after = replace(after, edition=before.edition + 1)
            # The row is written even if it is the same, so that replicas retry damaged files.
            histories.write(db, name, stored, after, has_bucket=self._has_bucket)
            if caller.prefix and not after.kept:
                removals.record(db, name, caller.prefix)
            return _Outcome(histories.read(db, name) or after, _dropped(before.kept, after.kept))

        return upgrades.change(self.database, change, is_urgent=is_urgent or action in _URGENT)


def _dropped(before: Entry | None, after: Entry | None) -> tuple[Version, ...]:
    kept = {version.number for version in after.versions} if after else set()
    return tuple(v for v in before.versions if v.number not in kept) if before else ()


def _existing(name: str, history: History) -> Entry:
    if history.entry:
        return history.entry
    raise _unknown(name)


def _unknown(name: str) -> NotFoundError:
    return NotFoundError(f"no adapter is named {quote(name)}; GET /v1/adapters lists them")
