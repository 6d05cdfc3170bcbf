"""An adapter's saved tensors by module. Whatever no converter takes is a reason to refuse it."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import product

import torch

from adapter_commons.errors import AdapterError, MisfitError, quote, quote_some
from adapter_commons.identity.checkpoint import Checkpoint, LinearShape, bare
from lora_bridge.config import MERGE_REMEDY
from lora_bridge.factors import plain_name

_PEFT_PREFIX = "base_model.model."
_KEY = re.compile(
    r"(?P<module>.+?)\.(?:token_adapter\.)?(?:base_layer\.(?!lora_[AB]))?(?P<name>"
    r"lora_(?:[AB]|magnitude_vector)(?:\.default)?\.(?:weight|bias)"
    r"|(?:lora|hada|vera|trainable|ia3|served)_\w+(?:\.default)?"
    r"|(?:original_module\.|modules_to_save(?:\.default)?\.)?(?:weight|bias))"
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
                name = match["name"].replace(".default", "").replace("vector.weight", "vector")
                self._keys[module].setdefault(name, key)
        # With a resized vocabulary, PEFT saves a whole module under two names.
        for held, name in product(self._keys.values(), ("weight", "bias")):
            key = held.pop(f"modules_to_save.{name}", "")
            if key and held.setdefault(name, key) != key:
                del self._tensors[key]
        self._by_bare_name: dict[str, list[str]] = defaultdict(list)
        for module in dict.fromkeys(name.rpartition(".")[0] for name in base.parameters):
            self._by_bare_name[plain_name(module)].append(module)
        on_head = [m for m in self._keys if bare(m) == "score" and self.holds(m, "lora_")]
        if on_head and "score" not in self._by_bare_name:
            raise AdapterError(
                "it has a LoRA on a classifier's head (score) but not task_type='SEQ_CLS', so "
                "PEFT did not save the random head that it was trained on; train it again with "
                "that task_type, and without score in target_modules"
            )

    def modules_with(self, *names: str) -> list[str]:
        """Named as they were saved, as the config's patterns know them. By default all."""
        return sorted(m for m, held in self._keys.items() if held.keys() & set(names or held))

    def holds(self, module: str, beginning: str) -> bool:
        return any(name.startswith(beginning) for name in self._keys.get(module, ()))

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

    def take_if_there(self, module: str, name: str, *shape: int | None) -> torch.Tensor | None:
        return self.take(module, name, *shape) if name in self._keys.get(module, ()) else None

    def peek(self, module: str, name: str) -> torch.Tensor:
        return self._tensors[self._keys[module][name]]

    def target(self, module: str) -> str:
        """The base model's name for `module`, which may have been saved inside other wrappers."""
        candidates = self._by_bare_name.get(plain_name(module), [])
        return candidates[0] if module not in candidates and len(candidates) == 1 else module

    def shape(self, module: str) -> LinearShape:
        if shape := self.base.modules.get(self.target(module)):
            return shape
        raise MisfitError(
            f"the base model has no layer named {quote(module)}; serve it on the model that it "
            "was trained for"
        )

    def check_all_taken(self) -> None:
        if self._tensors:
            raise AdapterError(
                f"{quote_some(self._tensors)} have no place in a LoRA; {MERGE_REMEDY}"
            )


def is_copy(saved: torch.Tensor, original: torch.Tensor) -> bool:
    """Training may have held the base model in fewer bits."""
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    return any(saved.equal(original.to(dtype).float()) for dtype in dtypes)
