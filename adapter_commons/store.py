"""Immutable adapter files, named by content digest. Workers read only from here."""

import hashlib
import json
from pathlib import Path

from safetensors.torch import save

from adapter_commons.adapter import Adapter
from adapter_commons.canonical import CanonicalAdapter
from adapter_commons.peft_folder import CONFIG_FILE, WEIGHTS_FILE


class Store:
    def __init__(self, root: Path) -> None:
        self._root = root

    def path(self, digest: str) -> Path:
        return self._root / digest

    def put(self, canonical: CanonicalAdapter) -> Adapter:
        config = json.dumps(canonical.config, sort_keys=True).encode()
        weights = save(canonical.tensors)
        content = hashlib.sha256(config)
        content.update(weights)
        entry = self.path(content.hexdigest())
        if not entry.exists():
            entry.mkdir()
            (entry / CONFIG_FILE).write_bytes(config)
            (entry / WEIGHTS_FILE).write_bytes(weights)
        return Adapter(
            digest=entry.name,
            kind=canonical.kind,
            peft_type=canonical.peft_type,
            size_bytes=len(config) + len(weights),
            virtual_tokens=canonical.virtual_tokens,
            rank=canonical.rank,
            warnings=canonical.warnings,
        )
