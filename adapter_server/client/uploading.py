"""Chooses what a client sends of a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from adapter_commons.errors import reading_source
from adapter_commons.sources import peft_layout as layout
from adapter_commons.sources.companions import (
    adapter_files,
    check_above,
    other_weights,
    template_settings,
)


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
            contents |= {n: template_settings(files[n]) for n in layout.SWIFT_FILES if n in files}
        for name, content in contents.items():
            files[name] = Path(scratch, name)
            files[name].write_bytes(content)
        yield files
