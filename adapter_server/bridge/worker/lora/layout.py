"""Gives a stored LoRA the names, and the order of rows, that vLLM's model has."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch
from vllm.lora.utils import parse_fine_tuned_lora_name

from adapter_commons.identity.checkpoint import LinearShape, bare
from adapter_commons.worker.holder import Tensors
from adapter_server.bridge.worker.lora.layers import linear_shapes
from lora_bridge.factors import EMBEDDING, HEAD, Factors, canonical_factors, factor_keys, last_name
from lora_bridge.lora.vectors import ModuleVectors, Role, vectors_in

# Transformers 5 has renamed Mixtral's block, and vLLM has not.
_NEW_BLOCK, _OLD_BLOCK = ".mlp.", ".block_sparse_moe."
_REGROUPED = ("FalconForCausalLM", "BloomForCausalLM")


class Layout:
    def __init__(self, manager: Any, experts: Mapping[str, LinearShape]) -> None:
        """`manager` is a `LoRAModelManager`. `experts` are those that take a LoRA."""
        self._manager, self._shapes = manager, {**linear_shapes(manager), **experts}
        # Some checkpoints hold as one matrix what vLLM lists as the parts of a fused layer.
        self._parts = {
            name: parts
            for name, parts in manager.packed_modules.items()
            if name not in self._shapes and all(part in self._shapes for part in parts)
        }
        for name, parts in self._parts.items():
            outputs = sum(self._shapes[part].outputs for part in parts)
            self._shapes[name] = LinearShape(outputs, self._shapes[parts[0]].inputs)
        self._paths: dict[Any, list[str]] = defaultdict(list)
        self._modules = dict(manager.model.named_modules(remove_duplicate=False))
        for path, module in self._modules.items():
            self._paths[module].append(path)
        mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
        self._renames = mapper.get_rename_mapper() if mapper else None
        self._is_regrouped = type(manager.model).__name__ in _REGROUPED
        self._name = cache(self._find_name)
        self._keys_that_are_values = _keys_that_are_values(manager.model, self._shapes)
        permuting = (
            getattr(m, "permute_qk_weight_for_rotary", None) for m in manager.model.modules()
        )
        self._permute = next(filter(None, permuting), None)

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
        factors: dict[str, Factors] = {}
        vectors: ModuleVectors = {}
        for module, each in canonical_factors(tensors).items():
            if last_name(module) not in (EMBEDDING, HEAD):
                parts = self._cut(self._name(module), each.b)
                factors |= {name: Factors(each.a, b) for name, b in parts.items()}
        for (module, role), values in vectors_in(tensors).items():
            name = self._name(module)
            parts = {name: values} if role is Role.INPUT_SCALE else self._cut(name, values)
            vectors |= {(part, role): rows for part, rows in parts.items()}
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
        others = [name.replace(_NEW_BLOCK, _OLD_BLOCK), name.replace(_OLD_BLOCK, _NEW_BLOCK)]
        others += [name.replace(".shared_experts.", f".shared_{end}.") for end in ("mlp", "expert")]
        # Gemma 3n keeps the layers around its embedding one module further down.
        others.append(re.sub(r"(?=per_layer_model_proj|altup_proj)", "self_decoder.", name))
        # A shared expert hangs in two places, and vLLM knows it by one of them.
        parent, _, leaf = name.rpartition(".")
        others += [f"{path}.{leaf}" for path in self._paths.get(self._modules.get(parent), ())]
        return next((each for each in (name, *others) if each in self._shapes), name)

    def _cut(self, name: str, rows: torch.Tensor) -> dict[str, torch.Tensor]:
        """A module's rows in vLLM's order, by the parts that vLLM knows."""
        if name in self._keys_that_are_values:
            return dict.fromkeys((name, f"{name.removesuffix('k_proj')}v_proj"), rows)
        if not (parts := self._parts.get(name)):
            return {name: self._in_order(name, rows)}
        widths = [self._shapes[part].outputs for part in parts]
        return dict(zip(parts, torch.split(rows, widths), strict=True))

    def _in_order(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        """Falcon and Bloom keep each key and value beside their queries. vLLM sorts them apart.

        vLLM also gives Llama 4's queries and keys the order of its own rotary embedding.
        """
        if self._permute:
            return torch.as_tensor(self._permute(f"{name}.weight", rows)[1])
        if not (self._is_regrouped and last_name(name) == "query_key_value"):
            return rows
        layer = self._manager.modules[name].base_layer
        groups = torch.unflatten(rows, 0, (layer.total_num_kv_heads, -1, layer.head_size))
        parts = (groups[:, :-2], groups[:, -2:-1], groups[:, -1:])
        return torch.cat([part.flatten(0, 2) for part in parts])


def _keys_that_are_values(model: Any, layers: Iterable[str]) -> list[str]:
    """Gemma 4's full attention may have no `v_proj`. vLLM gives it one, as a copy of `k_proj`."""
    text: Any = model.config.get_text_config() if hasattr(model, "config") else None
    kinds = text.layer_types if getattr(text, "attention_k_eq_v", False) else ()
    ends = tuple(
        f".layers.{at}.self_attn.v_proj"
        for at, kind in enumerate(kinds)
        if kind == "full_attention"
    )
    return [f"{name.removesuffix('v_proj')}k_proj" for name in layers if name.endswith(ends)]
