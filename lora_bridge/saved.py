"""An adapter's saved tensors by module. Whatever no converter takes is a reason to refuse it."""

import re
from collections import defaultdict
from collections.abc import Mapping

import torch

from adapter_commons.errors import AdapterError, quote, quote_some
from adapter_commons.identity.checkpoint import Checkpoint, LinearShape, bare
from lora_bridge.config import MERGE_REMEDY

_PEFT_PREFIX = "base_model.model."
_KEY = re.compile(
    r"(?P<module>.+?)\.(?:token_adapter\.)?(?:base_layer\.)?(?P<name>"
    r"lora_[AB](?:\.default)?\.weight|(?:lora|hada|vera|trainable)_\w+(?:\.default)?|weight|bias)"
)


class SavedTensors:
    def __init__(self, tensors: Mapping[str, torch.Tensor], base: Checkpoint) -> None:
        self.base = base
        self.warnings: list[str] = []
        self._tensors = dict(tensors)
        # module -> name within it -> key
        self._keys: dict[str, dict[str, str]] = defaultdict(dict)
        for key in tensors:
            if match := _KEY.fullmatch(key):
                module = match["module"].removeprefix(_PEFT_PREFIX)
                self._keys[module].setdefault(match["name"].replace(".default", ""), key)
        self._by_bare_name: dict[str, list[str]] = defaultdict(list)
        for module in base.modules:
            self._by_bare_name[bare(module)].append(module)

    def modules_with(self, *names: str) -> list[str]:
        """Named as they were saved, which is how the config's patterns know them."""
        return sorted(module for module, held in self._keys.items() if held.keys() & set(names))

    def holds(self, module: str | None = None) -> bool:
        """Whether a tensor is left, of `module` or of any."""
        return bool(self._keys.get(module) if module else self._tensors)

    def take(self, module: str, name: str, *shape: int | None) -> torch.Tensor:
        """None in `shape` stands for any size."""
        key = self._keys.get(module, {}).pop(name, None)
        if key is None:
            raise AdapterError(f"{quote(module)} lacks {name}; save it again with PEFT")
        tensor = self._tensors.pop(key)
        fits = tensor.ndim == len(shape) and all(
            size > 0 if wanted is None else size == wanted
            for size, wanted in zip(tensor.shape, shape, strict=True)
        )
        if not fits:
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise AdapterError(
                f"{quote(key)} has shape {list(tensor.shape)} but its config and its other tensors "
                f"need [{wanted}]; use the config and the weights of one training run"
            )
        return tensor

    def target(self, module: str) -> str:
        """The base model's name for `module`, which may have been saved inside other wrappers."""
        candidates = self._by_bare_name.get(bare(module), [])
        return candidates[0] if module not in candidates and len(candidates) == 1 else module

    def shape(self, module: str) -> LinearShape:
        if shape := self.base.modules.get(self.target(module)):
            return shape
        raise AdapterError(
            f"the base model has no layer named {quote(module)}; serve it on the model that it "
            "was trained for"
        )

    def drop_base_copies(self) -> None:
        """PEFT saves the embeddings beside a LoRA on them. Unchanged, they have no effect."""
        for module in self.modules_with("weight"):
            if (target := self.target(module)) in self.base.modules:
                key = self._keys[module].pop("weight")
                _check_unchanged(key, self._tensors.pop(key), self.base.weight(target))
                if key := self._keys[module].pop("bias", ""):
                    _check_unchanged(key, self._tensors.pop(key), self.base.weight(target, "bias"))

    def check_all_taken(self) -> None:
        if biases := [key for key in self._tensors if key.endswith(".bias")]:
            raise AdapterError(
                f"it trains biases ({quote_some(biases)}); train it with bias='none', or "
                f"{MERGE_REMEDY}"
            )
        if self._tensors:
            raise AdapterError(
                f"{quote_some(self._tensors)} have no place in a LoRA; {MERGE_REMEDY}"
            )


def _check_unchanged(key: str, saved: torch.Tensor, original: torch.Tensor) -> None:
    if saved.shape != original.shape:
        cause = "a resized vocabulary" if saved.shape[1:] == original.shape[1:] else "another model"
        raise AdapterError(
            f"it was trained on {cause}: {quote(key)} has shape {list(saved.shape)} but the base "
            f"model's has {list(original.shape)}; serve it on a base model of that size, or "
            f"{MERGE_REMEDY}"
        )
    # Training may have held the base model in fewer bits.
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    if not any(saved.equal(original.to(dtype).float()) for dtype in dtypes):
        raise AdapterError(
            f"its copy of {quote(key)} differs from the base model's; check that it was trained "
            f"on this model, or {MERGE_REMEDY}"
        )
