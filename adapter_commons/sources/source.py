"""Where an adapter comes from: a folder, a repository on the Hugging Face Hub, or a bucket."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from adapter_commons.errors import AdapterError, ForbiddenError, quote
from adapter_commons.sources.bucket import SCHEME
from adapter_commons.sources.companions import adapter_files
from adapter_commons.sources.peft_layout import ADAPTER_FILES, WEIGHTS_FILE, locate

_PART = r"\w[\w.-]*"
_HUB_ID = re.compile(
    rf"(hf://)?(?P<repo>{_PART}/{_PART})(/(?P<subfolder>{_PART}(/{_PART})*))?"
    rf"(@(?P<revision>{_PART}(/{_PART})*))?",
    re.ASCII,
)
_BUCKET = re.compile(_PART, re.ASCII)


@dataclass(frozen=True)
class HubSource:
    repo: str
    subfolder: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class BucketSource:
    # Without a slash at the end.
    url: str
    # Whether it is one of the roots that the server allows, so nothing above it may be read.
    is_topmost: bool = False


Source = Path | HubSource | BucketSource


def parse_source(text: str, subfolder: str | None = None, revision: str | None = None) -> Source:
    """A folder, a bucket URL, or `org/repo[/subfolder][@revision]` if `org` is no folder."""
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
    if text.startswith(SCHEME):
        return parse_bucket_url(f"{text.rstrip('/')}/{(subfolder or '').strip('/')}")
    return path / (subfolder or "")


def parse_bucket_url(text: str) -> BucketSource:
    """Servers differ in what they make of `..` and the like, so those could lead out of a root."""
    url = text.rstrip("/")
    bucket, *folders = url.removeprefix(SCHEME).split("/")
    if ":" in bucket or "@" in bucket:
        raise AdapterError("a bucket URL takes no credentials or port; use the AWS_* variables")
    if not _BUCKET.fullmatch(bucket) or not all(map(_is_plain, folders)):
        raise AdapterError(
            f"{quote(text)} is no plain bucket URL; write s3://BUCKET/FOLDER, with no empty or "
            "dots-only part, and none of \\ ? %"
        )
    return BucketSource(url)


def _is_plain(part: str) -> bool:
    return bool(part.strip(".")) and part.isprintable() and not set(part) & set("\\?%")


def confine(folder: Source, roots: Sequence[Path | BucketSource]) -> Source:
    """Refuse unless the folder and the adapter's files lie under `roots`, symlinks resolved.

    Returns the source to read.
    """
    if isinstance(folder, BucketSource):
        allowed = tuple(f"{root.url}/" for root in roots if isinstance(root, BucketSource))
        if not f"{folder.url}/".startswith(allowed):
            raise ForbiddenError(
                "the server reads buckets only under its --adapter-roots; check the URL, or upload "
                "the adapter"
            )
        return replace(folder, is_topmost=not folder.url.startswith(allowed))
    if not isinstance(folder, Path):
        return folder
    real_roots = [os.path.realpath(root) for root in roots if isinstance(root, Path)]

    def is_allowed(path: Path) -> bool:
        return any(Path(os.path.realpath(path)).is_relative_to(root) for root in real_roots)

    def check(path: Path) -> None:
        if not is_allowed(path):
            raise ForbiddenError(
                "the server reads folders only under its --adapter-roots; check the path, or "
                f"upload the adapter, as `adapter-server add` does if it finds {WEIGHTS_FILE}"
            )

    # First the folder alone, so that the reply says nothing about what lies outside the roots.
    check(folder)
    found = locate(folder)
    for name in ADAPTER_FILES:
        check(found / name)
    for name, file in adapter_files(folder).items():
        if file != found / name and not is_allowed(file):
            raise saved_outside_the_roots()
        check(file)
    return folder


def saved_outside_the_roots() -> ForbiddenError:
    return ForbiddenError(
        "its trainer saved files that it needs into the folder above it, and they lie outside the "
        "server's --adapter-roots; add that folder to the roots, or upload the adapter"
    )
