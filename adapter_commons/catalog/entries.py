"""All served names in little memory. A name's rows become an `Entry` only when it is asked for."""

import json
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from functools import lru_cache
from itertools import groupby, islice
from operator import itemgetter
from typing import Any
from weakref import finalize

import msgspec
from sqlalchemy import JSON, Connection, String, cast, select

from adapter_commons.catalog.histories import as_history, as_version
from adapter_commons.catalog.records import Entry
from adapter_commons.catalog.schema import names, versions
from adapter_commons.errors import StorageError

_PAGE_NAMES, _FETCHED_ROWS, _KEPT_ENTRIES, _KEPT_PAGES = 64, 2000, 20_000, 16
# SQLite keeps this many KiB in memory, and the rest in a temporary file. `uses` has a row for each
# use of a stored adapter, with the hash of its digest.
_TABLES = """
    PRAGMA cache_size = -8192;
    CREATE TABLE pages (number INTEGER PRIMARY KEY, content BLOB);
    CREATE TABLE uses (hash INTEGER, page INTEGER);
"""
_COLUMNS = [*names.c, *(column for column in versions.c if column.name != "name")]
_KEYS = [column.name for column in _COLUMNS]
_JSON_KEYS = [column.name for column in _COLUMNS if isinstance(column.type, JSON)]
_DIGEST, _PARTS, _RELEASE, _SIZE = map(_KEYS.index, ("digest", "parts", "release", "size_bytes"))
_Rows = Iterable[Sequence[Any]]


class Entries(MutableMapping[str, Entry]):
    """Names that were read at start-up are *packed*, a few to each compressed page."""

    def __init__(self, rows: _Rows = ()) -> None:
        # An entry, or the number of its page.
        self._found: dict[str, Entry | int] = {}
        # The packed names that have aliases, a split or `keep_loaded`.
        self.released: list[str] = []
        self._db = sqlite3.connect("", check_same_thread=False)
        finalize(self, self._db.close)
        self._page = lru_cache(_KEPT_PAGES)(self._read_page)
        self._unpacked = lru_cache(_KEPT_ENTRIES)(self._unpack)
        self._db.executescript(_TABLES)
        by_name = ((name, list(own)) for name, own in groupby(rows, itemgetter(0)))
        while page := dict(islice(by_name, _PAGE_NAMES)):
            self._pack(page)
        self._db.executescript("CREATE INDEX by_hash ON uses (hash, page)")

    def __getitem__(self, name: str) -> Entry:
        found = self._found[name]
        return self._unpacked(found, name) if isinstance(found, int) else found

    def __setitem__(self, name: str, entry: Entry) -> None:
        self._found[name] = entry

    def __delitem__(self, name: str) -> None:
        del self._found[name]

    def __contains__(self, name: object) -> bool:
        return name in self._found

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)

    def is_packed(self, name: str) -> bool:
        return isinstance(self._found.get(name), int)

    def size_bytes(self, name: str) -> int:
        """The size of all the name's versions, found without unpacking its entry."""
        if isinstance(found := self._found[name], int):
            return sum(row[_SIZE] for row in self._page(found)[name])
        return found.size_bytes

    def packed_with(self, digest: str) -> Iterator[str]:
        """The packed names that need this stored adapter."""
        query = "SELECT DISTINCT page FROM uses WHERE hash = ?"
        for (number,) in self._db.execute(query, [hash(digest)]).fetchall():
            page = self._page(number)
            yield from (n for n in page if digest in _digests(page[n]) and self.is_packed(n))

    def _pack(self, page: dict[str, list[Sequence[Any]]]) -> None:
        number, content = len(self._found), zlib.compress(msgspec.msgpack.encode(page), 1)
        self._db.execute("INSERT INTO pages VALUES (?, ?)", (number, content))
        hashes = json.dumps([hash(digest) for own in page.values() for digest in _digests(own)])
        self._db.execute("INSERT INTO uses SELECT value, ? FROM json_each(?)", (number, hashes))
        self._found.update(dict.fromkeys(page, number))
        self.released += [n for n, own in page.items() if own[0][_RELEASE] not in (None, "null")]

    def _read_page(self, number: int) -> dict[str, _Rows]:
        query = "SELECT content FROM pages WHERE number = ?"
        (content,) = self._db.execute(query, [number]).fetchone()
        return msgspec.msgpack.decode(zlib.decompress(content), type=dict)

    def _unpack(self, number: int, name: str) -> Entry:
        rows = [dict(zip(_KEYS, row, strict=True)) for row in self._page(number)[name]]
        for row in rows:
            row |= {key: json.loads(row[key] or "null") for key in _JSON_KEYS}
        entry = as_history(rows[0], {row["number"]: as_version(row) for row in rows}).entry
        assert entry
        return entry


def read(db: Connection) -> Entries:
    columns = (cast(each, String) if each.name in _JSON_KEYS else each for each in _COLUMNS)
    is_served = names.c.current_version.is_not(None) | names.c.hidden_version.is_(None)
    query = select(*columns).join_from(names, versions).where(is_served)
    query = query.order_by(names.c.name, versions.c.number)
    try:
        return Entries(map(tuple, db.execute(query.execution_options(yield_per=_FETCHED_ROWS))))
    except sqlite3.OperationalError as error:
        raise StorageError(f"a temporary file failed ({error}); make room in TMPDIR") from error


def _digests(rows: _Rows) -> Iterator[str]:
    for row in rows:
        parts = () if row[_PARTS] == "[]" else json.loads(row[_PARTS])
        yield from [part["digest"] for part in parts] or [row[_DIGEST]]
