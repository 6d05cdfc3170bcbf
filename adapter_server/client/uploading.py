"""Chooses what a client sends of a folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from adapter_commons.errors import reading_source
from adapter_commons.sources import peft_layout as layout
from adapter_commons.sources.companions import adapter_files, check_above, other_weights


def can_upload(source: Path) -> bool:
    """An upload takes no pickles."""
    files = adapter_files(source)
    is_pickled = layout.PICKLED_VALUE_HEAD_FILE in files and layout.VALUE_HEAD_FILE not in files
    return bool(layout.WEIGHTS_FILE in files or layout.shards_among(files)) and not is_pickled


@contextmanager
def files_of(source: Path) -> Iterator[dict[str, Path]]:
    """By name. Weights that the server does not apply are sent empty, so that it can name them."""
    with TemporaryDirectory() as scratch:
        with reading_source():
            files = adapter_files(source)
            if (source / layout.MODULES_FILE).is_file() and layout.MODULES_FILE not in files:
                # PEFT's named adapter in a subfolder would be sent without its pooling.
                check_above([layout.MODULES_FILE], layout.locate(source).name)
            contents = dict.fromkeys(other_weights(files), b"")
            contents |= {n: _template_settings(files[n]) for n in layout.SWIFT_FILES if n in files}
        for name, content in contents.items():
            files[name] = Path(scratch, name)
            files[name].write_bytes(content)
        yield files


def _template_settings(file: Path) -> bytes:
    """A trainer's other arguments stay here, since they may hold its token for the Hub."""
    try:
        given = json.loads(file.read_bytes())
        return json.dumps({key: given[key] for key in layout.SWIFT_KEYS if key in given}).encode()
    except (ValueError, TypeError, RecursionError):
        return b""
