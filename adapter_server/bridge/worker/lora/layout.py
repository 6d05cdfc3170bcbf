"""Gives a stored LoRA the names, and the order of rows, that vLLM's model has."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch
from vllm.lora.utils import parse_fine_tuned_lora_name

from adapter_commons.identity.checkpoint import LinearShape, bare
from adapter_commons.worker.holder import Tensors
from adapter_server.bridge.older_models import FUSED_ATTENTION
from adapter_server.bridge.worker.lora.layers import linear_shapes
from lora_bridge.factors import EMBEDDING, HEAD, Factors, canonical_factors, factor_keys, last_name
from lora_bridge.lora.vectors import ModuleVectors, Role, vectors_in

# Transformers 5 has renamed Mixtral's block, and vLLM has not.
_NEW_BLOCK, _OLD_BLOCK = ".mlp.", ".block_sparse_moe."


class Layout:
    def __init__(self, manager: Any, experts: Mapping[str, LinearShape]) -> None:
        """`manager` is a `LoRAModelManager`. `experts` are those that take a LoRA."""
        self._manager, self._shapes = manager, {**linear_shapes(manager), **experts}
        mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
        self._renames = mapper.get_rename_mapper() if mapper else None
        self._is_regrouped = FUSED_ATTENTION.get(type(manager.model).__name__) == "query_key_value"
        self._name = cache(self._find_name)

    def adaptable(
        self, modules: Iterable[str], ends: Mapping[str, LinearShape]
    ) -> dict[str, LinearShape]:
        """Those of `modules`, named as in PEFT, that the model's layers or `ends` have."""
        offered, shapes = dict(self._shapes), {}
        for module in modules:
            # Popped, since two modules with one name in vLLM would overwrite each other.
            if shape := ends.get(bare(module)) or offered.pop(self._find_name(module), None):
                shapes[module] = shape
        return shapes

    def arrange(self, tensors: Tensors) -> tuple[dict[str, Factors], ModuleVectors]:
        """Without the embedding and the head."""
        factors, vectors = {}, {}
        for module, each in canonical_factors(tensors).items():
            if last_name(module) not in (EMBEDDING, HEAD):
                name = self._name(module)
                factors[name] = Factors(each.a, self._in_order(name, each.b))
        for (module, role), values in vectors_in(tensors).items():
            name = self._name(module)
            vectors[name, role] = (
                values if role is Role.INPUT_SCALE else self._in_order(name, values)
            )
        # Up to 0.34, vLLM cannot tell how wide a fused layer's first part is if it is left out.
        for name in [name for name in factors if last_name(name) == "in_proj_z"]:
            shape = self._shapes[first := f"{name.removesuffix('z')}qkv"]
            idle = Factors(torch.zeros(1, shape.inputs), torch.zeros(shape.outputs, 1))
            factors.setdefault(first, idle)
        return factors, vectors

    def _find_name(self, module: str) -> str:
        owner, _, matrix = module.rpartition(".")
        # A model's mapper may have a rule for the names of its experts' weights.
        asked, rest = (owner, f".{matrix}") if owner.endswith(".experts") else (module, "")
        name = str(parse_fine_tuned_lora_name(factor_keys(asked)[0], self._renames)[0]) + rest
        others = (name.replace(_NEW_BLOCK, _OLD_BLOCK), name.replace(_OLD_BLOCK, _NEW_BLOCK))
        return next((each for each in (name, *others) if each in self._shapes), name)

    def _in_order(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        """Falcon and Bloom keep each key and value beside their queries. vLLM sorts them apart."""
        if not (self._is_regrouped and last_name(name) == "query_key_value"):
            return rows
        layer = self._manager.modules[name].base_layer
        groups = torch.unflatten(rows, 0, (layer.total_num_kv_heads, -1, layer.head_size))
        parts = (groups[:, :-2], groups[:, -2:-1], groups[:, -1:])
        return torch.cat([part.flatten(0, 2) for part in parts])
