"""Tells, in a tree of folders, those that hold an adapter from those that only group others."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from adapter_commons.identity.names import prefixes_of
from adapter_commons.sources import peft_layout as layout
from adapter_commons.sources.companions import is_top_of_a_save

MAX_DEPTH = 8
_CHECKPOINT = re.compile(r"checkpoint-\d+")
_FILES_OF_A_SAVE = frozenset((*layout.ADAPTER_FILES, *layout.WHOLE_MODEL_FILES))


def names_in(top: Path, served: Collection[str] = ()) -> list[str]:
    """Such as `acme/support`. A folder that has no adapter below it is named too, to be refused.

    The names that are `served` stay while their folders do, so that no stray file renames one.
    """
    present = (name for name in served if os.path.isdir(top / name))  # noqa: PTH112 (never raises)
    roles = {top / prefix: False for name in present for prefix in prefixes_of(name)}
    roles = {top / name: True for name in served} | roles
    found = (each for folder in _subfolders(top) for each, _ in _leaves(folder, (top,), roles))
    return [folder.relative_to(top).as_posix() for folder in found]


def _leaves(
    folder: Path, above: tuple[Path, ...], roles: Mapping[Path, bool]
) -> Iterator[tuple[Path, bool]]:
    """Each comes with whether it is a save. `roles` say that of some folders."""
    inner: list[tuple[Path, bool]] = []
    with suppress(OSError):
        if roles[folder] if folder in roles else _is_a_save(folder):
            yield folder, True
            return
        # A link may lead back up.
        if any(map(folder.samefile, above)):
            return
        for each in _subfolders(folder) if len(above) < MAX_DEPTH else ():
            inner += _leaves(each, (*above, folder), roles)
    yield from inner if any(is_a_save for _, is_a_save in inner) else [(folder, False)]


def _is_a_save(folder: Path) -> bool:
    """A save is one adapter, even if its weights lie in a subfolder."""
    names = [each.name for each in folder.iterdir()]
    is_a_run = any(map(_CHECKPOINT.fullmatch, names))
    return is_a_run or not _FILES_OF_A_SAVE.isdisjoint(names) or is_top_of_a_save(folder)


def _subfolders(folder: Path) -> list[Path]:
    shown = (each for each in folder.iterdir() if not each.name.startswith("."))
    return list(filter(os.path.isdir, shown))
