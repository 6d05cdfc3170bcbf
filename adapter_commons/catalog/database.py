"""Reads and changes the catalog. A change is one transaction, on disk when it returns."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from sqlalchemy import Connection, func, select, true

from adapter_commons.catalog import (
    copies,
    entries,
    events,
    histories,
    quota,
    releases,
    survey,
    upgrades,
)
from adapter_commons.catalog.connections import Database, Postgres, Sqlite
from adapter_commons.catalog.events import Events
from adapter_commons.catalog.keys import Keys, check_is_valid
from adapter_commons.catalog.quota import Holdings
from adapter_commons.catalog.records import Entry, History, Origin, Version
from adapter_commons.catalog.reports import Action
from adapter_commons.catalog.requests import AT_ONCE, Arrival, Author, Update
from adapter_commons.catalog.roster import Roster
from adapter_commons.catalog.schema import names, versions
from adapter_commons.catalog.starts import Starts
from adapter_commons.catalog.totals import Totals
from adapter_commons.catalog.verdicts import Verdicts
from adapter_commons.errors import NotFoundError, RequestError, quote
from adapter_commons.identity.adapter import Adapter
from adapter_commons.identity.callers import Caller
from adapter_commons.identity.names import is_name
from adapter_commons.identity.weights import UNKNOWN

_NEW = History(None, 0, None)


class Catalog:
    """Its methods block, and may be called from any thread or process."""

    def __init__(self, file: Path | Postgres, keep_versions: int) -> None:
        self.keep_versions = keep_versions
        database: Database = file if isinstance(file, Postgres) else Sqlite(file)
        self._database, self._has_bucket = database, isinstance(file, Postgres)
        self.events, self.keys, self.totals = Events(database), Keys(database), Totals(database)
        self.roster, self.verdicts = Roster(database), Verdicts(database)
        self.starts = Starts(database)

    def migrate(self, *, may_create: bool, may_upgrade: bool) -> None:
        """Bring the schema to this release's, in one transaction."""
        with self._database.transaction(long=True) as db:
            upgrades.upgrade(db, may_create=may_create, may_upgrade=may_upgrade)

    def close(self) -> None:
        self._database.engine.dispose()

    def changes(self, since: int = 0) -> tuple[int, dict[str, Entry | None]]:
        """The newest revision, and the names changed after `since`: None for a removed one."""
        with self._database.transaction(writes=False) as db:
            if (revision := histories.newest_revision(db)) <= since:
                return revision, {}
        with self._database.transaction(writes=False, long=True) as db:
            revision = histories.newest_revision(db)
            changed = histories.read_all(db, names.c.revision > since)
        return revision, {name: history.entry for name, history in changed.items()}

    def glance(self, most: int) -> tuple[int, int]:
        """The newest revision, and the number of versions, counted up to `most`."""
        some = select(versions.c.number).limit(most).subquery()
        with self._database.transaction(writes=False) as db:
            count = db.scalar(select(func.count()).select_from(some))
            return histories.newest_revision(db), count or 0

    def entries(self) -> entries.Entries:
        """All names that are served."""
        with self._database.transaction(writes=False, long=True) as db:
            return entries.read(db)

    def survey(self) -> survey.Survey:
        with self._database.transaction(writes=False, long=True) as db:
            return survey.read(db)

    def histories(self, only: Collection[str] | None = None) -> dict[str, History]:
        chosen = true() if only is None else names.c.name.in_(list(filter(is_name, only)))
        with self._database.transaction(writes=False, long=only is None) as db:
            return histories.read_all(db, chosen)

    def hidden(self) -> dict[str, Entry]:
        with self._database.transaction(writes=False, long=True) as db:
            found = histories.read_all(db, names.c.hidden_version.is_not(None))
        return {name: history.hidden for name, history in found.items() if history.hidden}

    def is_referenced(self, digest: str) -> bool:
        with self._database.transaction(writes=False) as db:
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
        source: str | None = None,
    ) -> Entry:
        """Add a version, unless the current one has that content, or for staging the newest.

        A flag or a watched folder gives a `fingerprint`. If that is the one it gave last time,
        nothing changes, so that later changes through the API stand. A hidden name comes back with
        its versions.
        """
        author = author or Author(Caller(origin))
        first_weights = self.starts.first() or UNKNOWN

        def added(history: History) -> History:
            if history.entry and not replace:
                raise RequestError(f"{quote(name)} exists; set load_inplace to replace it")
            number, now, actor = history.last_version + 1, int(time.time()), author.caller.name
            new = Version(name, number, adapter, origin, now, source=source, added_by=actor)
            return releases.added(
                history, new, fingerprint, arrival, self.keep_versions, first_weights
            )

        action = Action.ADD if arrival.activate else Action.STAGE
        return _existing(name, self._change(name, author, action, added))

    def rollback(self, name: str, number: int | None, author: Author | None = None) -> Entry:
        done = self._edit(name, author, Action.ROLLBACK, lambda e: releases.rolled_back(e, number))
        return _existing(name, done)

    def update(self, name: str, update: Update, pin: str | None, author: Author | None) -> Entry:
        action = Action.PROMOTE if update.current else Action.UPDATE
        done = self._edit(name, author, action, lambda entry: releases.updated(entry, update, pin))
        return _existing(name, done)

    def retire(self, name: str, pin: str, author: Author | None = None) -> Entry | None:
        return self._edit(name, author, Action.RETIRE, lambda e: releases.retired(e, pin)).entry

    def remove(self, name: str, origin: Origin, author: Author | None = None) -> None:
        """Remove all versions, hidden or not. Only the API removes a name that it does not own."""

        def removed(history: History) -> History | None:
            if origin is Origin.API and not history.kept:
                raise _unknown(name)
            if history.kept and origin in (Origin.API, history.kept.owner):
                return replace(history, entry=None, hidden=None, fingerprint=None)
            return None

        self._change(name, author or Author(Caller(origin)), Action.REMOVE, removed)

    def hide(self, name: str, owner: Origin) -> bool:
        """Stop serving a name, if `owner` owns it. Its versions and their files stay."""

        def hidden(history: History) -> History | None:
            is_owned = history.entry and history.entry.owner is owner
            return replace(history, entry=None, hidden=history.entry) if is_owned else None

        return self._change(name, Author(Caller(owner)), Action.HIDE, hidden) is not _NEW

    def adopt(self, name: str, history: History) -> None:
        """Take over a name that is new here from another catalog."""
        with upgrades.changing(self._database) as db:
            if histories.read(db, name):
                raise RequestError(f"{quote(name)} was added here meanwhile; try again")
            histories.write(db, name, None, history, has_bucket=self._has_bucket)

    def _edit(
        self, name: str, by: Author | None, action: Action, edit: Callable[[Entry], Entry | None]
    ) -> History:
        def edited(history: History) -> History:
            entry = edit(_existing(name, history))
            return replace(history, entry=entry and replace(entry, owner=Origin.API))

        return self._change(name, by or Author(Caller(Origin.API)), action, edited)

    def _change(
        self, name: str, author: Author, action: Action, make: Callable[[History], History | None]
    ) -> History:
        """Every change of a name. If `make` gives None, nothing is written and `_NEW` returned."""
        with upgrades.changing(self._database) as db:
            check_is_valid(db, author.caller)
            stored = histories.read(db, name)
            before = stored or _NEW
            author.check_match(name, before.kept)
            if (after := make(before)) is None:
                return _NEW
            _check_quota(db, author.caller, before.kept, after.kept)
            old = before.kept if action is Action.REMOVE else before.entry
            states = events.state(old, after.entry), events.state(after.entry, old)
            if states[0] != states[1]:
                events.record(db, author.caller.name, action, name, *states)
                after = replace(after, edition=before.edition + 1)
            # Even if nothing differs: replicas then look again at files that were damaged.
            histories.write(db, name, stored, after, has_bucket=self._has_bucket)
            return histories.read(db, name) or _NEW


def _check_quota(db: Connection, caller: Caller, before: Entry | None, after: Entry | None) -> None:
    if caller.key and quota.has_quota(caller.key) and after:
        more = Holdings(before is None, after.size_bytes - (before.size_bytes if before else 0))
        quota.check_quota(caller.key, quota.holdings(db, caller.prefix), more)


def _existing(name: str, history: History) -> Entry:
    if history.entry:
        return history.entry
    raise _unknown(name)


def _unknown(name: str) -> NotFoundError:
    return NotFoundError(f"no adapter is named {quote(name)}; GET /v1/adapters lists them")
