"""Writes and reads the file of a LoRA's `PackedCopy`."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import vllm
from vllm.lora.request import LoRARequest

from adapter_commons.worker import tiles
from adapter_commons.worker.native import source_digest
from adapter_commons.worker.panels import pack_all
from adapter_server.bridge.worker.lora.layout import Layout
from adapter_server.bridge.worker.lora.slots import LoraSlots
from lora_bridge.factors import Factors
from lora_bridge.lora.cpu_kernel import PackedLora
from lora_bridge.lora.cpu_loops import add_product


def packed_form(loras: LoraSlots, config: Any) -> str | None:
    """Stands for all that the packed bytes depend on, beside the LoRA. None if none are kept."""
    if not loras.kernel or config.parallel_config.world_size > 1:
        return None
    code = (pack_all, PackedLora, add_product, Factors, Layout, LoraSlots, type(loras.kernel))
    facts = (
        *(source_digest(*code), vllm.__version__, tiles.HAS_AVX512, tiles.MULTIPLIES_BFLOAT16),
        *(config.lora_config.lora_dtype, config.model_config.hf_config.to_json_string()),
        *((name, type(layer)) for name, layer in loras.manager.modules.items()),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def read_packed(loras: LoraSlots, request: LoRARequest, file: Path) -> bool:
    """Loads the LoRA. False if there is no such file."""
    with suppress(FileNotFoundError), file.open("rb") as stream:
        loras.load(request, {})
        loras.kernel.packed(request.lora_int_id).restore(stream)
        return True
    return False


def write_packed(loras: LoraSlots, request: LoRARequest, file: Path) -> None:
    """The file appears whole or not at all, since other engines may be loading the same LoRA."""
    unfinished = file.with_suffix(f".{os.getpid()}")
    # A full or read-only disk costs only the copy.
    with suppress(OSError):
        try:
            with unfinished.open("wb") as stream:
                loras.kernel.packed(request.lora_int_id).save(stream)
            unfinished.replace(file)
        finally:
            unfinished.unlink(missing_ok=True)
