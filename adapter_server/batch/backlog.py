"""A batch's rows, and where their results are, in a temporary file that keeps memory flat."""

import io
import json
import sqlite3
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from adapter_commons.errors import RequestError, quote
from adapter_server.batch.lines import Row, refused, row_of

MAX_LINE_LENGTH = 2**27
_TABLES = """
    PRAGMA cache_size = -1024;
    PRAGMA journal_mode = OFF;
    CREATE TABLE rows (id UNIQUE, line INTEGER PRIMARY KEY, custom_id, model, url, body, fault);
    CREATE UNIQUE INDEX by_custom_id ON rows (custom_id) WHERE fault IS NULL;
    CREATE INDEX by_model ON rows (model, line);
    CREATE TABLE results (line INTEGER PRIMARY KEY, start, size, has_failed);
"""


class Backlog:
    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(_TABLES)

    def close(self) -> None:
        self._db.close()

    def read(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                encoding = json.detect_encoding(file.peek(4)[:4])
                text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
                for number in count(1):
                    if not (line := text.readline(MAX_LINE_LENGTH)):
                        break
                    if len(line) == MAX_LINE_LENGTH:
                        raise RequestError(
                            f"line {number} has over {MAX_LINE_LENGTH} characters; write one "
                            "request on each line"
                        )
                    # Files that were joined have a byte order mark in the middle.
                    if line := line.strip().removeprefix("\ufeff"):
                        self._add(row_of(line, number))
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", error)
            raise RequestError(f"{quote(str(path))} cannot be read ({cause})") from error
        # Such a file is no batch at all, and its results would only bury the cause.
        first = self._db.execute("SELECT fault FROM rows ORDER BY fault NOT NULL, line LIMIT 1")
        if fault := (first.fetchone() or ["it is empty"])[0]:
            raise RequestError(f"{quote(str(path))} has no request; {fault}")

    def line_of(self, id: str) -> int | None:
        found = self._db.execute("SELECT line FROM rows WHERE id = ?", [id]).fetchone()
        return found[0] if found else None

    def note_result(self, line: int, start: int, size: int, has_failed: bool) -> None:
        values = (line, start, size, has_failed)
        self._db.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?)", values)

    def unanswered(self) -> Iterator[Row]:
        """Those of one `model` come together, so that each adapter is loaded once."""
        query = "SELECT * FROM rows WHERE NOT EXISTS (SELECT 1 FROM results WHERE line = rows.line)"
        return map(Row._make, self._db.execute(f"{query} ORDER BY model, line"))

    def results(self) -> Iterator[tuple[int, int]]:
        """The start and the size of each, in the order of the input."""
        return self._db.execute("SELECT start, size FROM results ORDER BY line")

    def counts(self) -> tuple[int, int, int]:
        """Of the rows, of their results, and of those that are errors."""
        query = "SELECT (SELECT count(*) FROM rows), count(*), total(has_failed) FROM results"
        rows, results, errors = self._db.execute(query).fetchone()
        return rows, results, int(errors)

    def _add(self, row: Row) -> None:
        try:
            self._db.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        except sqlite3.IntegrityError:
            query = "SELECT line FROM rows WHERE custom_id = ? AND fault IS NULL"
            (first,) = self._db.execute(query, [row.custom_id]).fetchone()
            self._add(refused(row.line, row.custom_id, f"line {first} has that `custom_id` too"))
