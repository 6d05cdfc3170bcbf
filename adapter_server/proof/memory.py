"""Remembers proofs: in the catalog for a fleet, and in the user's cache for every other store."""

import hashlib
import json
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
import platformdirs

from adapter_server.proof.verdict import Verdict

_PACKAGES = (
    "adapter_server/bridge",
    "adapter_server/proof",
    "adapter_commons/worker",
    "adapter_cpu",
    "lora_bridge",
    "prompt_adapter",
)


def key_of(*facts: object) -> str:
    """Our own code counts too, since it may change without a new version number."""
    text = json.dumps([*facts, _own_code()], sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()


def recall(key: str) -> Verdict | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(_file(key).read_bytes(), type=Verdict)
    return None


def remember(key: str, verdict: Verdict) -> None:
    """A read-only home folder costs nothing, as long as the catalog has the verdict."""
    with suppress(OSError):
        _file(key).parent.mkdir(parents=True, exist_ok=True)
        _file(key).write_bytes(msgspec.json.encode(verdict))


def _file(key: str) -> Path:
    return platformdirs.user_cache_path("adapter-server") / "proofs" / f"{key}.json"


@cache
def _own_code() -> str:
    root, code = Path(__file__).parents[2], hashlib.sha256()
    for source in sorted(file for name in _PACKAGES for file in (root / name).rglob("*.py")):
        code.update(source.read_bytes())
    return code.hexdigest()
