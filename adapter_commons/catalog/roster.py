"""The replicas that are live. All times are by the database's clock, so theirs need not agree."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import BigInteger, cast, func, or_, select

from adapter_commons.catalog import purges
from adapter_commons.catalog.connections import Database
from adapter_commons.catalog.schema import replicas

LIVE_SECONDS = 15
_NOW = cast(func.extract("epoch", func.current_timestamp()), BigInteger)
_AGE = _NOW - replicas.c.seen_at
_WITH_NAMES = {"resident", "resident_alone", "transient", "leaving"}
_FORGOTTEN = _AGE > 3600


class Roster:
    def __init__(self, database: Database) -> None:
        self._database = database

    def write(self, replica: str, report: Mapping[str, Any] | None) -> None:
        """A report of None takes the replica off the roster."""
        with self._database.transaction(in_turn=False) as db:
            db.execute(replicas.delete().where(or_(replicas.c.id == replica, _FORGOTTEN)))
            if report and purges.after(db, report["position"][0]):
                # Its lists may have the names of a tenant that has been purged since.
                report = {**report, **{key: [] for key in report.keys() & _WITH_NAMES}}
            if report:
                db.execute(replicas.insert().values(id=replica, seen_at=_NOW, report=report))

    def forget_the_silent(self) -> list[str]:
        """Their reports have names of adapters. Returns their hosts."""
        silent = replicas.delete().where(_AGE > LIVE_SECONDS).returning(replicas.c.report)
        with self._database.transaction(in_turn=False) as db:
            return sorted(report["host"] for report in db.scalars(silent))

    def read(self) -> dict[str, tuple[int, dict[str, Any]]]:
        """Each one's last report, and how many seconds old that is."""
        query = select(replicas.c.id, _AGE, replicas.c.report).where(_AGE <= LIVE_SECONDS)
        with self._database.transaction(writes=False) as db:
            return {id: (age, report) for id, age, report in db.execute(query.order_by("id"))}
