"""The layers that a bitsandbytes checkpoint has left unquantised, under vLLM's names for them.

vLLM's plugin looks for its own names in the config's list, which has those of Transformers. It
quantises the layers that it misses while it loads them, and the model is then another.
"""

from collections.abc import Iterator
from typing import Any

from vllm.model_executor.model_loader.utils import get_model_cls

from adapter_commons.identity.checkpoint import Checkpoint
from lora_bridge.factors import USUAL_PARTS

BITSANDBYTES = "bitsandbytes"


def is_saved_by_bitsandbytes(config: Any) -> bool:
    """`config` is the `ModelConfig`."""
    scheme = getattr(config.hf_config, "quantization_config", None) or {}
    return bool(scheme.get("quant_method") == BITSANDBYTES)


def is_quantised_on_load(config: Any) -> bool:
    """As with `--quantization bitsandbytes` on 16-bit files."""
    return config.quantization == BITSANDBYTES and not is_saved_by_bitsandbytes(config)


class PlainLayers:
    def __init__(self, config: Any, download_dir: str | None) -> None:
        """`config` is the `ModelConfig` of a model that bitsandbytes has saved."""
        model_class = get_model_cls(config)
        stored = Checkpoint(config.model, config.revision, download_dir).bitsandbytes_layers
        # The names in the files.
        self.weights = {name for name, is_quantised in stored.items() if not is_quantised}
        mapper = getattr(model_class, "hf_to_vllm_mapper", None)
        rename = mapper.get_rename_mapper().apply_list if mapper else list
        # vLLM's class for Transformers' models names its fused layers only once it is built.
        fused = getattr(model_class, "packed_modules_mapping", None) or USUAL_PARTS
        wholes = {part: whole for whole, parts in fused.items() for part in parts}
        # For each layer, fused or not, whether each of the stored weights in it is quantised.
        self._parts: dict[str, dict[str, bool]] = {}
        for name, is_quantised in stored.items():
            for renamed in rename([name]):
                owner, dot, last = renamed.removesuffix(".weight").rpartition(".")
                for layer in {last, wholes.get(last, last)}:
                    self._parts.setdefault(owner + dot + layer, {})[name] = is_quantised

    @property
    def names(self) -> list[str]:
        return [layer for layer, parts in self._parts.items() if not any(parts.values())]

    def fused_with_quantised(self) -> Iterator[str]:
        """The plain weights that vLLM keeps in one matrix with quantised ones."""
        for parts in self._parts.values():
            if any(parts.values()):
                yield from self.weights & parts.keys()
