"""Has a sandbox process load an adapter's tokenizer, so that this one never sees a costly one."""

import hashlib
import pickle
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cachetools import LRUCache, cached

from adapter_commons.errors import AdapterError
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.sandbox.pool import JobError, Sandbox
from adapter_commons.sources.peft_layout import check_text_size, hash_files
from adapter_commons.tokenizer import files
from adapter_commons.tokenizer.costs import Profile
from adapter_commons.tokenizer.description import Description

_JOBS = "adapter_commons.tokenizer.trials"
# The limits of a job have a fixed part, and a share for each of the base model's tokens.
_SECONDS, _SECONDS_PER_TOKEN = 5, 1e-4
_BYTES, _BYTES_PER_TOKEN = 256 * 2**20, 6 * 2**10
# Stands in for the size of a base model's tokenizer that cannot be read.
_USUAL_TOKENS = 2**17
# Checkpoints of one run all bring the same files.
_KEPT_LOADS = 2
_KEPT_PASSES = 4096
_SANDBOX = Sandbox(keep=1)


@dataclass(frozen=True)
class Loaded:
    # None for a tokenizer that exists in Python alone.
    description: Description | None
    class_name: str
    vocabulary: Mapping[str, int]
    eos_token: str | None
    eos_token_id: int | None
    pad_token: str | None
    pad_token_id: int | None


@lru_cache(1)
def describe_base(base: Checkpoint) -> Description | None:
    tokenizer = base.plain_tokenizer
    return Description.of(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else None


@lru_cache(1)
def _profile(base: Checkpoint) -> Profile:
    backend = getattr(base.plain_tokenizer, "backend_tokenizer", None)
    return Profile.of(backend, getattr(base.plain_tokenizer, "response_template", None))


def _key(folder: Path, base: Checkpoint) -> tuple[str, Checkpoint]:
    names = files.saved_in(folder)
    for name in names:
        check_text_size(name, (folder / name).stat().st_size)
    return f"{names} {hash_files(folder, names)}", base


@cached(LRUCache(_KEPT_LOADS), key=_key, lock=threading.Lock())
def load(folder: Path, base: Checkpoint) -> Loaded:
    """Refuses a tokenizer that fails, or that could be costly on some text."""
    usual = describe_base(base)
    base_hash = hashlib.sha256(usual.backend).hexdigest() if usual else ""
    with TemporaryDirectory() as scratch:
        options = files.copy_cleaned(folder, base, copy := Path(scratch))
        found = _run("load", base, copy, pickle.dumps(options), _profile(base), base_hash)
        own = None
        if "backend" in found:
            own = Description((copy / found.pop("backend")).read_bytes(), found.pop("settings"))
    return Loaded(own, **found)


@cached(LRUCache(_KEPT_PASSES), key=lambda own, base: (own.content, base), lock=threading.Lock())
def check_cost(own: Description, base: Checkpoint) -> None:
    """For a stored tokenizer, which was added under other rules or beside another base model's."""
    _run("judge", base, own, _profile(base))


def _run(job: str, base: Checkpoint, *arguments: object) -> dict[str, Any]:
    tokens = _profile(base).tokens or _USUAL_TOKENS
    seconds = _SECONDS + int(tokens * _SECONDS_PER_TOKEN)
    memory = _BYTES + tokens * _BYTES_PER_TOKEN
    try:
        found: dict[str, Any] = _SANDBOX.run(
            f"{_JOBS}:{job}", *arguments, seconds=seconds, memory=memory
        )
    except JobError as error:
        raise AdapterError(
            f"loading its tokenizer {error}, and may have {seconds} s and {memory // 2**20} MiB; "
            "keep to the size and steps of the base model's, or serve it alone, with --tokenizer"
        ) from error
    if fault := found.pop("fault", None):
        raise AdapterError(f"its tokenizer {fault}")
    return found
