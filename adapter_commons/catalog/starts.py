"""The base weights that the servers of a store have started with, by their fingerprints."""

from sqlalchemy import Connection, select

from adapter_commons.catalog import upgrades
from adapter_commons.catalog.connections import Database
from adapter_commons.catalog.schema import base_weights


class Starts:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._first: str | None = None

    def record(self, weights: str) -> str | None:
        """Returns the weights of the start before this one, if any is known."""
        newest = select(base_weights).order_by(base_weights.c.number.desc()).limit(1)

        def record(db: Connection) -> str | None:
            number, last = db.execute(newest).first() or (0, None)
            if last != weights:
                db.execute(base_weights.insert().values(number=number + 1, fingerprint=weights))
            return last

        return upgrades.change(self._database, record, is_urgent=True)

    def first(self) -> str | None:
        """A version whose release recorded no weights is taken to be made for these."""
        if self._first is None:
            with self._database.transaction(writes=False) as db:
                self._first = db.scalar(select(base_weights.c.fingerprint).filter_by(number=1))
        return self._first
