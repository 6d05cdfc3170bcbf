"""Transactions on SQLite and on PostgreSQL. In both, writers take turns, and so have one order."""

import fcntl
import hashlib
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any, Protocol, TypeVar

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    create_engine,
    event,
    exc,
    func,
    make_url,
    select,
    text,
)
from sqlalchemy.engine import ExceptionContext

from adapter_commons.catalog.reserve import Reserve
from adapter_commons.catalog.schema import metadata
from adapter_commons.errors import OutageError, StartupError, StorageError, writing_to_disk
from adapter_commons.store.disk import locked

ResultT = TypeVar("ResultT")

_SQLITE_SETTINGS = (
    # Each commit is synced, and so survives a power cut.
    "synchronous = EXTRA",
    # A read must work when the disk is full, so it sorts in memory.
    "temp_store = MEMORY",
    # The log shrinks to this again after a large change.
    f"journal_size_limit = {2**24}",
)
# What SQLite says on a full disk, depending on which of its files it could not extend or create.
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
# libpq's settings, unless the URL has its own. By default it waits minutes for a lost host.
_POSTGRES_DEFAULTS = {
    "application_name": "adapter-server",
    "connect_timeout": "3",
    "keepalives_idle": "5",
    "keepalives_interval": "1",
    "target_session_attrs": "read-write",
    "tcp_user_timeout": "5000",
}
# The lock's number is arbitrary. A replica that freezes while it has the turn loses it.
_TAKE_TURN = (
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '25s'; "
    "SET LOCAL idle_in_transaction_session_timeout = '20s'; "
    "SELECT pg_advisory_xact_lock(7017280452245743464)"
)
_TAKE_SNAPSHOT = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
_OWNS_DATABASE = text(
    "SELECT pg_has_role(datdba, 'USAGE') FROM pg_database WHERE datname = current_database()"
)
# A rewrite keeps the deleted rows that such a session, or a standby, may still see.
_ARE_OLDER = text(
    "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE coalesce(datname = current_database(), true)"
    " AND greatest(age(backend_xmin), age(backend_xid)) > age(CAST(:now AS xid)))"
    " OR EXISTS (SELECT FROM pg_replication_slots WHERE age(xmin) > age(CAST(:now AS xid)))"
)
_DEADLINE_SECONDS = _SCRUB_SECONDS = 10
_UNSURE = (
    "the catalog's database went away as it saved the change, which may or may not have been "
    "made; look at the adapter before you try again"
)


def in_parts(values: Iterable[ResultT]) -> list[list[ResultT]]:
    """For `IN`, since a statement takes only so many values."""
    listed = list(values)
    return [listed[at : at + 1000] for at in range(0, len(listed), 1000)]


class Database(Protocol):
    engine: Engine

    def transaction(
        self, *, writes: bool = True, long: bool = False, in_turn: bool = True
    ) -> AbstractContextManager[Connection]:
        """A reader sees one moment. A writer sees all earlier writers, and commits durably.

        Unless it is `long`, a statement that takes ten seconds may count as an outage. Without
        `in_turn`, a writer that touches only its own rows need not wait for the others.
        """

    def urgently(self, work: Callable[[Connection], ResultT], *, long: bool = False) -> ResultT:
        """Runs `work` as a writer, even if the store's disk is full. It may run several times."""

    def try_lock(self, name: str, seconds: float) -> AbstractContextManager[bool]:
        """Yields whether the caller has the lock, and never waits. It holds up no transaction.

        The lock ends with its process, and may end after `seconds`.
        """

    def scrub(self) -> bool:
        """Rewrites the files without what was deleted. False if others kept it from that."""

    def faults(self) -> list[str]:
        """What the database finds wrong with its own files."""


class Sqlite:
    def __init__(self, file: Path) -> None:
        url = URL.create("sqlite", database=str(file))
        arguments = {"timeout": 30, "isolation_level": None}
        self.engine = create_engine(url, connect_args=arguments, max_overflow=-1)
        event.listen(self.engine, "connect", _set_up)
        self._lock_file = file.with_suffix(".lock")
        self._reserve = Reserve(file.with_suffix(".reserve"))

    def prepare(self) -> None:
        """Turns on the write-ahead log, with which no reader waits, and fills the reserve."""
        self._with_room(lambda: self._pragma("journal_mode = WAL"))
        with suppress(OSError):
            self._reserve.fill()

    @contextmanager
    def transaction(
        self, *, writes: bool = True, long: bool = False, in_turn: bool = True
    ) -> Iterator[Connection]:
        """An ordinary writer is refused before it could use the room of the urgent ones."""
        if writes:
            with writing_to_disk():
                self._reserve.fill()
        with _refusing(), self._begin(writes=writes) as db:
            yield db

    def urgently(self, work: Callable[[Connection], ResultT], *, long: bool = False) -> ResultT:
        def attempt() -> ResultT:
            with self._begin(writes=True) as db:
                return work(db)

        return self._with_room(attempt)

    def _with_room(self, attempt: Callable[[], ResultT]) -> ResultT:
        with _refusing():
            while True:
                try:
                    return attempt()
                except exc.DBAPIError as error:
                    code = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF
                    if code not in _NO_ROOM or not self._reserve.give_some():
                        raise
                # The next writers can then use the room that the log already has.
                with suppress(exc.DBAPIError):
                    self._pragma("wal_checkpoint(PASSIVE)")

    @contextmanager
    def _begin(self, *, writes: bool) -> Iterator[Connection]:
        with self.engine.begin() as db:
            db.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield db

    def _pragma(self, pragma: str) -> list[Any]:
        """The first column of its result."""
        with self.engine.connect() as db:
            return list(db.exec_driver_sql(f"PRAGMA {pragma}").scalars())

    def scrub(self) -> bool:
        try:
            with self.engine.connect() as db:
                # Otherwise it would build the whole new file in memory.
                db.exec_driver_sql("PRAGMA temp_store = FILE")
                db.detach()
                db.exec_driver_sql("VACUUM")
            return self._pragma("wal_checkpoint(TRUNCATE)") == [0]
        except exc.DBAPIError:
            return False

    def faults(self) -> list[str]:
        try:
            return [line for line in self._pragma("integrity_check(5)") if line != "ok"]
        except exc.DBAPIError as error:
            return [str(error.orig)]

    @contextmanager
    def try_lock(self, name: str, seconds: float) -> Iterator[bool]:
        """The servers of one machine share one lock for all names."""
        with ExitStack() as stack:
            with writing_to_disk():
                self._lock_file.touch()
                lock = locked(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_ours = stack.enter_context(lock)
            yield is_ours


def _set_up(connection: sqlite3.Connection, _: object) -> None:
    for setting in _SQLITE_SETTINGS:
        connection.execute(f"PRAGMA {setting}").fetchall()


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except exc.DBAPIError as error:
        raise StorageError(
            f"the catalog cannot be used ({error.orig}), and nothing was changed; check the "
            "store's disk and try again"
        ) from error


class Postgres:
    def __init__(self, address: str) -> None:
        try:
            url = make_url(address).set(drivername="postgresql+psycopg")
            if "@" in (url.host or ""):
                raise ValueError
            # Prepared statements would not survive a pooler such as PgBouncer.
            self.engine = create_engine(
                url.set(query={**_POSTGRES_DEFAULTS, **url.query}),
                connect_args={"prepare_threshold": None},
                pool_size=2,
            )
        except ImportError as error:
            raise StartupError(
                "--catalog needs psycopg; run: pip install 'psycopg[binary]'"
            ) from error
        except (exc.ArgumentError, ValueError):
            # The cause would show the password.
            raise StartupError(
                "--catalog is no valid URL; write postgresql://USER@HOST:PORT/DATABASE, and put "
                "the password in PGPASSWORD"
            ) from None
        event.listen(self.engine, "handle_error", _drop_if_useless)

    def urgently(self, work: Callable[[Connection], ResultT], *, long: bool = False) -> ResultT:
        with self.transaction(long=long) as db:
            return work(db)

    @contextmanager
    def transaction(
        self, *, writes: bool = True, long: bool = False, in_turn: bool = True
    ) -> Iterator[Connection]:
        commits = False
        try:
            with self.engine.connect() as db, nullcontext() if long else _deadline(db), db.begin():
                if in_turn:
                    db.exec_driver_sql(_TAKE_TURN if writes else _TAKE_SNAPSHOT)
                yield db
                commits = writes
        except (exc.DBAPIError, exc.TimeoutError) as error:
            outage = OutageError(_UNSURE) if commits else OutageError.of("the catalog's database")
            raise outage from getattr(error, "orig", error)

    @contextmanager
    def try_lock(self, name: str, seconds: float) -> Iterator[bool]:
        """A transaction holds it, since a session's lock would not survive a pooler."""
        number = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
        with ExitStack() as stack:
            try:
                db = self.engine.connect()
                stack.callback(_close_quietly, db)
                with _deadline(db):
                    limit = f"idle_in_transaction_session_timeout = {ceil(1000 * seconds)}"
                    db.exec_driver_sql(f"SET LOCAL {limit}")
                    is_ours = db.scalar(select(func.pg_try_advisory_xact_lock(number)))
            except (exc.DBAPIError, exc.TimeoutError) as error:
                raise OutageError.of("the catalog's database") from getattr(error, "orig", error)
            yield bool(is_ours)

    def scrub(self) -> bool:
        """It never queues for a table's lock, since all readers would then queue behind it."""
        with suppress(exc.DBAPIError), self.engine.connect() as db:
            db.execution_options(isolation_level="AUTOCOMMIT")
            # The planner's old samples have names too. Only the database's owner may remove them.
            samples = ["pg_statistic"] if db.scalar(_OWNS_DATABASE) else []
            return _rewrite(db, list(metadata.tables)) and _rewrite(db, samples)
        return False

    def faults(self) -> list[str]:
        return []


def _rewrite(db: Connection, tables: list[str]) -> bool:
    """Whether each table got a new file, once all older transactions had ended."""
    deadline = time.monotonic() + _SCRUB_SECONDS
    now = {"now": str(db.execute(select(func.txid_current())).scalar_one() % 2**32)}
    while db.scalar(_ARE_OLDER, now):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    while tables and time.monotonic() < deadline:
        file = select(func.pg_relation_filenode(tables[-1]))
        before = db.scalar(file)
        db.exec_driver_sql(f"VACUUM (FULL, ANALYZE, SKIP_LOCKED) {tables[-1]}")
        if db.scalar(file) == before:
            time.sleep(0.05)
        else:
            deadline = time.monotonic() + _SCRUB_SECONDS
            tables.pop()
    return not tables


def _drop_if_useless(failure: ExceptionContext) -> None:
    """After a failover, the pool's connections may lead to a server that has become a standby.
    After a timeout, a connection still waits for its answer.
    """
    from psycopg import OperationalError, errors

    if isinstance(failure.original_exception, OperationalError | errors.ReadOnlySqlTransaction):
        failure.is_disconnect = True


def _close_quietly(db: Connection) -> None:
    """The database may have ended the connection already, and its lock with it."""
    db.invalidate()
    db.close()


@contextmanager
def _deadline(db: Connection) -> Iterator[None]:
    """Bounds the wait for each answer. libpq would wait for ever for a server that has frozen, and
    Python's exit would wait for that thread.
    """
    driver: Any = db.connection.driver_connection
    driver.wait = partial(driver.wait, timeout=_DEADLINE_SECONDS)
    try:
        yield
    finally:
        del driver.wait
