"""Reads a file of examples into objects, each with the number of its line."""

import csv
import hashlib
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from adapter_commons.errors import RequestError, quote

MAX_BYTES = 2**28
_BLANK = re.compile(r"\s*")
_BETWEEN = re.compile(r"\s*(,\s*)?")


@dataclass(frozen=True)
class Unreadable:
    reason: str


@dataclass(frozen=True)
class DataFile:
    name: str
    sha256: str
    records: list[tuple[int, object]]


def read_file(path: Path) -> DataFile:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise RequestError(f"{quote(path.name)} is over {MAX_BYTES >> 20} MiB; give a sample")
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise RequestError(f"{quote(str(path))} cannot be read ({error.strerror})") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RequestError(
            f"line {line} of {quote(path.name)} is not UTF-8; save the file as JSON lines or CSV, "
            "in UTF-8"
        ) from error
    if path.suffix.lower() in (".csv", ".tsv"):
        records = _table(text)
    else:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        records = _array(text) if text.lstrip().startswith("[") else _lines(text)
    return DataFile(path.name, hashlib.sha256(content).hexdigest(), list(records))


def _lines(text: str) -> Iterator[tuple[int, object]]:
    # `splitlines` would also split at U+2028, which JSON allows in a string.
    for number, line in enumerate(text.split("\n"), 1):
        # Files that were joined have a byte order mark in the middle.
        if line := line.strip().removeprefix("\ufeff"):
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                yield number, _not_json(error)


def _array(text: str) -> Iterator[tuple[int, object]]:
    decoder, line, counted = json.JSONDecoder(), 1, 0
    at = _end_of(_BLANK, text, text.index("[") + 1)
    while True:
        line, counted = line + text.count("\n", counted, at), at
        if text.startswith("]", at):
            if text[at + 1 :].strip():
                yield line, Unreadable("more follows the list; write one object on each line")
            return
        try:
            record, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            yield getattr(error, "lineno", line), _not_json(error)
            return
        yield line, record
        at = _end_of(_BETWEEN, text, at)


def _table(text: str) -> Iterator[tuple[int, object]]:
    header = text.lstrip().partition("\n")[0]
    csv.field_size_limit(MAX_BYTES)
    rows = csv.reader(
        io.StringIO(text, newline=""), delimiter=max(",;\t", key=header.count), strict=True
    )
    names: list[str] = []
    line = 1
    try:
        for cells in rows:
            if not names:
                names = [cell.strip().lower() for cell in cells] if any(cells) else []
                if twice := [name for name in names if name and names.count(name) > 1]:
                    yield line, Unreadable(f"two columns are named {quote(twice[0])}")
                    return
            elif any(cell.strip() for cell in cells[len(names) :]):
                yield line, Unreadable("it has more cells than the header; put its text in quotes")
            elif any(cell.strip() for cell in cells):
                yield line, {name: cell for name, cell in zip(names, cells, strict=False) if cell}
            line = rows.line_num + 1
    except csv.Error as error:
        yield line, Unreadable(f"it is not valid CSV ({error})")


def _end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def _not_json(error: Exception) -> Unreadable:
    cause = (
        f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
    )
    return Unreadable(f"it is not a JSON object on one line ({cause or 'it is too deep or long'})")
