"""Where an export goes."""

import os
from pathlib import Path
from zipfile import ZipFile

from adapter_commons.errors import RequestError, quote


def new_path(path: str | os.PathLike[str]) -> Path:
    """Refuses a path that exists, since an export must not mix with other files."""
    if (target := Path(path).expanduser()).exists():
        raise RequestError(f"{quote(str(target))} exists; export to a new path")
    return target


def write_zip(folder: Path, archive: Path) -> Path:
    """The files are not compressed, since weights would hardly shrink."""
    with ZipFile(archive, "w") as opened:
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            opened.write(file, file.relative_to(folder))
    return archive
