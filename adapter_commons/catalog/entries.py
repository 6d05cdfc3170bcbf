"""All served names in little memory. A name's rows become an `Entry` only when it is asked for."""

import json
import zlib
from array import array
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from functools import lru_cache
from itertools import groupby, islice
from operator import itemgetter
from tempfile import SpooledTemporaryFile
from typing import Any
from weakref import finalize

import msgspec
import numpy as np
from sqlalchemy import JSON, Connection, String, cast, select

from adapter_commons.catalog.histories import as_history, as_version
from adapter_commons.catalog.records import Entry
from adapter_commons.catalog.schema import names, versions
from adapter_commons.errors import writing_to_disk

_PAGE_NAMES, _FETCHED_ROWS, _KEPT_ENTRIES, _KEPT_PAGES = 64, 2000, 20_000, 16
# Pages beyond this go to a temporary file.
_BYTES_IN_MEMORY = 2**23
_PAGE_BITS = 2**24 - 1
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
        self._pages, self._ends = SpooledTemporaryFile(_BYTES_IN_MEMORY), array("q", [0])  # noqa: SIM115
        finalize(self, self._pages.close)
        self._page = lru_cache(_KEPT_PAGES)(self._read_page)
        self._unpacked = lru_cache(_KEPT_ENTRIES)(self._unpack)
        # For each use of a stored adapter, its digest's hash with its page in the low bits.
        uses = array("q")
        by_name = ((name, list(own)) for name, own in groupby(rows, itemgetter(0)))
        while page := dict(islice(by_name, _PAGE_NAMES)):
            number = len(self._ends) - 1
            self._pages.write(zlib.compress(msgspec.msgpack.encode(page), 1))
            self._ends.append(self._pages.tell())
            self._found.update(dict.fromkeys(page, number))
            self.released += [
                n for n, own in page.items() if own[0][_RELEASE] not in (None, "null")
            ]
            digests = (digest for own in page.values() for digest in _digests(own))
            uses.extend(hash(digest) & ~_PAGE_BITS | number for digest in digests)
        self._pages.flush()
        self._uses = np.asarray(uses)
        self._uses.sort()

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
        """It unpacks nothing."""
        if isinstance(found := self._found[name], int):
            return sum(row[_SIZE] for row in self._page(found)[name])
        return found.size_bytes

    def packed_with(self, digest: str) -> Iterator[str]:
        """The packed names that need this stored adapter."""
        first = self._uses.searchsorted(hash(digest) & ~_PAGE_BITS)
        end = self._uses.searchsorted(hash(digest) | _PAGE_BITS, "right")
        for number, _ in groupby(self._uses[first:end] & _PAGE_BITS):
            page = self._page(int(number))
            yield from (n for n in page if digest in _digests(page[n]) and self.is_packed(n))

    def _read_page(self, number: int) -> dict[str, _Rows]:
        start, end = self._ends[number : number + 2]
        self._pages.seek(start)
        return msgspec.msgpack.decode(zlib.decompress(self._pages.read(end - start)), type=dict)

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
    with writing_to_disk():
        return Entries(map(tuple, db.execute(query.execution_options(yield_per=_FETCHED_ROWS))))


def _digests(rows: _Rows) -> Iterator[str]:
    for row in rows:
        parts = () if row[_PARTS] == "[]" else json.loads(row[_PARTS])
        yield from [part["digest"] for part in parts] or [row[_DIGEST]]
