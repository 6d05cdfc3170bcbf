"""The verdicts of start-up proofs, so that the servers of one store prove a model only once."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sqlalchemy import select

from adapter_commons.catalog.connections import Database
from adapter_commons.catalog.schema import verdicts

_POLL_SECONDS = 0.5
_PATIENCE_SECONDS = 600


class Verdicts:
    """A verdict is a text, under a key that stands for all that it depends on."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def read(self, key: str) -> str | None:
        with self._database.transaction(writes=False) as db:
            found: str | None = db.scalar(select(verdicts.c.verdict).filter_by(key=key))
            return found

    def write(self, key: str, verdict: str) -> None:
        """An earlier verdict under that key is replaced."""
        with self._database.transaction() as db:
            db.execute(verdicts.delete().filter_by(key=key))
            db.execute(verdicts.insert().values(key=key, verdict=verdict))

    @contextmanager
    def proving(
        self,
        key: str,
        on_wait: Callable[[], None] = lambda: None,
        patience_seconds: float = _PATIENCE_SECONDS,
    ) -> Iterator[str | None]:
        """Yields the verdict, or None if the caller is to prove and `write` inside the block.

        While another server is in that block, this one calls `on_wait` once and waits. It takes
        over if the other dies or leaves without a verdict, or after `patience_seconds`.
        """
        deadline, has_waited = time.monotonic() + patience_seconds, False
        while (verdict := self.read(key)) is None and time.monotonic() < deadline:
            with self._database.try_lock(key, patience_seconds) as is_ours:
                if is_ours:
                    # The last holder may have written since the read above.
                    yield self.read(key)
                    return
            if not has_waited:
                has_waited = True
                on_wait()
            time.sleep(_POLL_SECONDS)
        yield verdict
