"""What all replicas have counted of the versions in splits, and the feedback on all versions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Table, func, select
from sqlalchemy.dialects import postgresql, sqlite

from adapter_commons.catalog import upgrades
from adapter_commons.catalog.connections import Database
from adapter_commons.catalog.plans import MAX_STEPS
from adapter_commons.catalog.schema import SUMS, ratings, secrets, tallies, timeline, versions
from adapter_commons.catalog.tallies import Cell, Measure, Sums, Tally, added_up
from adapter_commons.errors import ConflictError, NotFoundError

# For so long, a reply takes feedback, and the timeline keeps a minute.
KEPT_MINUTES = 7 * 24 * 60
_POINTS = 60


@dataclass(frozen=True)
class Window:
    """One split of a name."""

    # A tally for each group of each version.
    groups: Mapping[int, list[Tally]]
    # The same for the splits before it that were asked for.
    earlier: list[dict[int, list[Tally]]]
    # Of each version, in any split or none.
    feedback: Mapping[int, Sums]


class Figures:
    def __init__(self, database: Database) -> None:
        self._database = database

    def reply_secret(self) -> bytes:
        """All replicas sign their replies' ids with it."""
        with self._database.transaction(writes=False) as db:
            secret = db.execute(select(secrets.c.value).filter_by(name="replies")).scalar_one()
        return bytes.fromhex(secret)

    def add(self, counted: Mapping[Cell, Tally], minute: int) -> None:
        """`minute` is the present one."""
        with upgrades.changing(self._database) as db:
            _add(db, _of_kept_versions(db, counted))
            for name in {cell.name for cell in counted}:
                # Feedback may still come for any step of a rollout.
                own = select(tallies.c.split).filter_by(name=name).distinct()
                newest = own.order_by(tallies.c.split.desc())
                if too_old := db.scalar(newest.offset(MAX_STEPS).limit(1)):
                    is_too_old = tallies.c.split.between(1, too_old)
                    db.execute(tallies.delete().filter_by(name=name).where(is_too_old))
            db.execute(timeline.delete().where(timeline.c.minute < minute - KEPT_MINUTES))

    def rate(self, reply: str, cells: Iterable[Cell], score: float, minute: int) -> bool:
        """False if the reply had this score already. `cells` has one for each of its versions."""
        tally = {Measure.FEEDBACK: Sums.of(score)}
        with upgrades.changing(self._database) as db:
            earlier = db.scalar(select(ratings.c.score).filter_by(reply=reply))
            if earlier not in (None, score):
                raise ConflictError(f"that reply has the score {earlier:g}, and only one counts")
            if not (counted := _of_kept_versions(db, dict.fromkeys(cells, tally))):
                raise NotFoundError("the version that wrote that reply has been deleted")
            if earlier is None:
                db.execute(ratings.insert().values(reply=reply, score=score, minute=minute))
                _add(db, {cell: tally for cell in counted if cell.split})
                _upsert(db, tallies, (((c.name, c.version, 0, 0), tally) for c in counted))
            # The day more allows for replicas whose clocks differ.
            db.execute(ratings.delete().where(ratings.c.minute < minute - KEPT_MINUTES - 1440))
        return earlier is None

    def window(self, name: str, splits: tuple[int, int] | None) -> Window:
        """`splits` are the first and the last. With None, it is the last that drew a request."""
        found: dict[int, dict[int, list[Tally]]] = defaultdict(dict)
        with upgrades.reading(self._database) as db:
            newest = select(func.max(tallies.c.split)).filter_by(name=name)
            first, last = splits or [db.scalar(newest) or 1] * 2
            is_wanted = (tallies.c.split == 0) | tallies.c.split.between(first, last)
            for row in db.execute(select(tallies).filter_by(name=name).where(is_wanted)).mappings():
                found[row["split"]].setdefault(row["version"], []).append(_tally(row))
        feedback = {at: own[0][Measure.FEEDBACK] for at, own in found.pop(0, {}).items()}
        return Window(found.pop(last, {}), list(found.values()), feedback)

    def over_time(self, name: str) -> tuple[int, dict[tuple[int, int], Tally]]:
        """The minutes in a period, and a tally by each period's first minute and by version."""
        minute = timeline.c.minute
        with upgrades.reading(self._database) as db:
            span = db.scalar(select(func.max(minute) - func.min(minute)).filter_by(name=name))
            width = (span or 0) // _POINTS + 1
            sums = (func.sum(timeline.c[column]).label(column) for column in SUMS)
            query = select((minute - minute % width).label("start"), timeline.c.version, *sums)
            query = query.where(timeline.c.name == name).group_by("start", "version")
            rows = db.execute(query.order_by("start", "version")).mappings()
            return width, {(row["start"], row["version"]): _tally(row) for row in rows}

    def adopt(self, other: "Figures") -> None:
        """From another catalog, for the names that have no figures here."""
        for table in (tallies, timeline):
            with upgrades.reading(other._database, long=True) as db:
                rows = db.execute(select(table)).mappings().all()
            with upgrades.changing(self._database, long=True) as db:
                known = set(db.scalars(select(table.c.name).distinct()))
                if new := [dict(row) for row in rows if row["name"] not in known]:
                    db.execute(table.insert(), new)


def forget(db: Connection, name: str, version: int) -> None:
    for table in (tallies, timeline):
        db.execute(table.delete().filter_by(name=name, version=version))


def _of_kept_versions(db: Connection, counted: Mapping[Cell, Tally]) -> dict[Cell, Tally]:
    is_named = versions.c.name.in_({cell.name for cell in counted})
    kept = set(map(tuple, db.execute(select(versions.c.name, versions.c.number).where(is_named))))
    return {cell: tally for cell, tally in counted.items() if (cell.name, cell.version) in kept}


def _add(db: Connection, counted: Mapping[Cell, Tally]) -> None:
    _upsert(db, tallies, (((c.name, c.version, c.split, c.group), t) for c, t in counted.items()))
    _upsert(db, timeline, (((c.name, c.version, c.minute), t) for c, t in counted.items()))


def _upsert(db: Connection, table: Table, given: Iterable[tuple[tuple[Any, ...], Tally]]) -> None:
    """Each tally comes with its row's primary key."""
    by_key = defaultdict(list)
    for key, tally in given:
        by_key[key].append(tally)
    columns = (*(column.name for column in table.primary_key), *SUMS)
    values = ((*key, *sum(added_up(*each).values(), ())) for key, each in by_key.items())
    if rows := [dict(zip(columns, row, strict=True)) for row in values]:
        new = (sqlite if db.dialect.name == "sqlite" else postgresql).insert(table)
        more = {column: table.c[column] + new.excluded[column] for column in SUMS}
        db.execute(new.on_conflict_do_update(index_elements=table.primary_key, set_=more), rows)


def _tally(row: Mapping[Any, Any]) -> Tally:
    return {m: Sums(*(row[f"{m}_{part}"] for part in Sums._fields)) for m in Measure}
