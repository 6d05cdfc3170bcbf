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


def packed_form(loras: LoadedLoras, config: Any) -> str | None:
    """Stands for all that the packed bytes depend on, beside the LoRA. None if none are packed."""
    if not loras.kernel:
        return None
    facts = (
        *(vllm.__version__, tiles.HAS_AVX512, tiles.MULTIPLIES_BFLOAT16, loras.kernel.layers),
        *(config.lora_config.lora_dtype, config.model_config.hf_config.to_json_string()),
        *((name, type(layer)) for name, layer in loras.manager.modules.items()),
    )
    form = hashlib.sha256(repr(facts).encode())
    for package in (adapter_commons, adapter_cpu, lora_bridge, bridge):
        for source in sorted(Path(package.__path__[0]).rglob("*.py")):
            form.update(source.read_bytes())
    return form.hexdigest()


def read_packed(loras: LoadedLoras, request: LoRARequest, file: Path) -> None:
    with file.open("rb") as stream:
        loras.load(request, {})
        loras.kernel.packed(request.lora_int_id).restore(stream)


def write_packed(loras: LoadedLoras, request: LoRARequest, file: Path) -> None:
    """A full or read-only disk costs only the copy. What has its name is whole."""
    unfinished = file.with_suffix(".part")
    with suppress(OSError):
        try:
            with unfinished.open("wb") as stream:
                loras.kernel.packed(request.lora_int_id).save(stream)
            unfinished.replace(file)
        finally:
            unfinished.unlink(missing_ok=True)
