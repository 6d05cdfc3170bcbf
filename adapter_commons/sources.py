"""Where an adapter comes from: a folder, or a repository on the Hugging Face Hub."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from adapter_commons.errors import AdapterError, ForbiddenError, quote
from adapter_commons.peft_layout import ADAPTER_FILES, WEIGHTS_FILE, locate

_PART = r"\w[\w.-]*"
_HUB_ID = re.compile(
    rf"(hf://)?(?P<repo>{_PART}/{_PART})(/(?P<subfolder>{_PART}(/{_PART})*))?"
    rf"(@(?P<revision>{_PART}(/{_PART})*))?",
    re.ASCII,
)


@dataclass(frozen=True)
class HubSource:
    repo: str
    subfolder: str | None = None
    revision: str | None = None


def parse_source(
    text: str, subfolder: str | None = None, revision: str | None = None
) -> Path | HubSource:
    """A folder, or `org/repo[/subfolder][@revision]` if no folder is named `org`."""
    if "\0" in text + (subfolder or ""):
        raise AdapterError("its source holds a NUL character; give a folder or a Hub id")
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises for an unknown user)
    starts_here = os.path.isdir(text.partition("/")[0])  # noqa: PTH112 (never raises)
    if text.startswith("hf://") or (_HUB_ID.fullmatch(text) and not starts_here):
        repo, _, inline_revision = text.partition("@")
        revision = revision or inline_revision
        full = repo + (f"/{subfolder.strip('/')}" if subfolder else "")
        full += f"@{revision}" if revision else ""
        if hub := _HUB_ID.fullmatch(full):
            return HubSource(hub["repo"], hub["subfolder"], hub["revision"])
        raise AdapterError(f"{quote(full)} is no Hub id; write org/repo[/subfolder][@revision]")
    if revision:
        raise AdapterError("a folder has no revision; leave it out, or give a Hub id")
    return path / (subfolder or "")


def confine(folder: Path, roots: Sequence[Path]) -> None:
    """Refuse unless the folder and the adapter's files lie under `roots`, symlinks resolved."""
    real_roots = [os.path.realpath(root) for root in roots]

    def check(path: Path) -> None:
        real = Path(os.path.realpath(path))
        if not any(real.is_relative_to(root) for root in real_roots):
            raise ForbiddenError(
                "the server reads folders only under its --adapter-roots; check the path, or "
                f"upload the adapter, as `adapter-server add` does if it finds {WEIGHTS_FILE}"
            )

    # First the folder alone, so that the reply says nothing about what lies outside the roots.
    check(folder)
    found = locate(folder)
    for name in ADAPTER_FILES:
        check(found / name)
