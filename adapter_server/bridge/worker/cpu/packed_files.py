"""Writes and reads the file of a LoRA's `PackedCopy`."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import vllm
from vllm.lora.request import LoRARequest

import adapter_commons
import adapter_cpu
import lora_bridge
from adapter_cpu.native import tiles
from adapter_server import bridge
from adapter_server.bridge.worker.lora.loaded import LoadedLoras


class PackedFiles:
    def __init__(self, loras: LoadedLoras, config: Any) -> None:
        self._loras, self._config = loras, config

    def form(self) -> str:
        """Stands for all that the packed bytes depend on, beside the LoRA."""
        loras, config = self._loras, self._config
        facts = (
            *(vllm.__version__, tiles.HAS_AVX512, tiles.MULTIPLIES_BFLOAT16, loras.wrapper.layers),
            *(config.lora_config.lora_dtype, config.model_config.hf_config.to_json_string()),
            *((name, type(layer)) for name, layer in loras.manager.modules.items()),
        )
        form = hashlib.sha256(repr(facts).encode())
        for package in (adapter_commons, adapter_cpu, lora_bridge, bridge):
            for source in sorted(Path(package.__path__[0]).rglob("*.py")):
                form.update(source.read_bytes())
        return form.hexdigest()

    def read(self, request: LoRARequest, file: Path) -> None:
        with file.open("rb") as stream:
            self._loras.load(request, {})
            self._loras.wrapper.packed(request.lora_int_id).restore(stream)

    def write(self, request: LoRARequest, file: Path) -> None:
        """A full or read-only disk costs only the copy. A file gets its name once it is whole."""
        unfinished = file.with_suffix(".part")
        with suppress(OSError):
            try:
                with unfinished.open("wb") as stream:
                    self._loras.wrapper.packed(request.lora_int_id).save(stream)
                unfinished.replace(file)
            finally:
                unfinished.unlink(missing_ok=True)
