"""The adapters that a proof makes up, each with its effect on Transformers' model.

They are saved in PEFT's format, but PEFT is not needed: a LoRA's reference is the model with the
update added to its weights.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from adapter_commons.identity.base_model import CacheShape
from adapter_commons.identity.checkpoint import LinearShape
from adapter_commons.sources.peft_layout import CONFIG_FILE, WEIGHTS_FILE

Tensors = dict[str, torch.Tensor]
# An update is about this large beside the weight that it changes.
_STRENGTH = 0.4


class What(StrEnum):
    BASE = "the base model"
    LORA = "a LoRA"
    DORA = "DoRA"
    ENDS = "a LoRA on the embedding and head"
    EXPERTS = "a LoRA on experts"
    SOFT_PROMPT = "a soft prompt"
    PREFIX = "a prefix"


@dataclass(frozen=True)
class Forward:
    """Transformers' model with one adapter."""

    model: Any
    # What the model is called with, for token ids of the shape `[1, tokens]`.
    inputs: Callable[[torch.Tensor], dict[str, Any]] = lambda ids: {"input_ids": ids}

    def __call__(self, tokens: Sequence[int]) -> Any:
        """The logits. Those of any virtual tokens come first."""
        return self.model(**self.inputs(torch.tensor([tokens]))).logits[0]


# It may replace the modules and weights of the model that it is given.
Adapt = Callable[[Any], Forward]


@dataclass(frozen=True)
class Subject:
    what: What
    adapt: Adapt
    # None for the base model.
    folder: Path | None = None
    # Why PEFT, although it was asked, is not the reference.
    peft_failure: str | None = None


BASE = Subject(What.BASE, Forward)


class Maker:
    def __init__(self, model: Any, folder: Path, rank: int, virtual_tokens: int) -> None:
        self._model, self._folder = model, folder
        self._rank, self._tokens = rank, virtual_tokens
        self._random = partial(torch.randn, generator=torch.Generator().manual_seed(1))

    def lora(self, what: What, modules: Sequence[str]) -> Subject:
        tensors: Tensors = {}
        weights: Tensors = {}
        for name in modules:
            module = self._model.get_submodule(name)
            is_table = isinstance(module, torch.nn.Embedding)
            is_turned = is_table or type(module).__name__ == "Conv1D"
            weight = module.weight.data.T if is_turned else module.weight.data
            a, b = self._factors(weight)
            keys = ("embedding_A", "embedding_B") if is_table else ("A.weight", "B.weight")
            tensors |= {f"{name}.lora_{key}": each for key, each in zip(keys, (a, b), strict=True)}
            weight = weight + b @ a
            if what is What.DORA:
                lengths = weight.norm(dim=1)
                wanted = lengths * (1 + 0.2 * self._random(len(lengths)))
                tensors[f"{name}.lora_magnitude_vector"] = wanted
                weight = weight * (wanted / lengths)[:, None]
            weights[f"{name}.weight"] = weight.T if is_turned else weight
        options = {"target_modules": list(modules), "use_dora": what is What.DORA}
        return self._lora(what, options, tensors, weights)

    def experts(self, shapes: Mapping[str, LinearShape]) -> Subject:
        """`shapes` has the parameters in the order of their definition."""
        tensors: Tensors = {}
        weights: Tensors = {}
        wrappers: dict[str, str] = {}
        for name in reversed(list(shapes)):
            owner, weight = name.rpartition(".")[0], self._model.get_parameter(name).data
            is_turned = getattr(self._model.get_submodule(owner), "is_transposed", False)
            a, b = self._factors(weight.mT if is_turned else weight)
            weights[name] = weight + ((b @ a).mT if is_turned else b @ a)
            # PEFT wraps the layer once for each parameter, and the first lies innermost.
            module = wrappers.get(owner, owner)
            wrappers[owner] = f"{module}.base_layer"
            tensors[f"{module}.lora_A.weight"] = a.flatten(0, 1)
            tensors[f"{module}.lora_B.weight"] = b.permute(1, 2, 0).flatten(1)
        options = {
            "target_modules": [],
            "target_parameters": list(shapes),
            "peft_version": "0.20.0",
        }
        return self._lora(What.EXPERTS, options, tensors, weights)

    @torch.no_grad()
    def soft_prompt(self) -> Subject:
        usual = self._model.get_input_embeddings()(torch.arange(3, 67))
        rows = self._random(self._tokens, usual.shape[1]) * usual.std()

        def adapt(model: Any) -> Forward:
            def inputs(ids: torch.Tensor) -> dict[str, Any]:
                text = model.get_input_embeddings()(ids)
                return {"inputs_embeds": torch.cat([rows[None].to(text.dtype), text], dim=1)}

            return Forward(model, inputs)

        config = {"peft_type": "PROMPT_TUNING", "token_dim": rows.shape[1]}
        # PEFT asks for these, and makes no use of them for a soft prompt.
        config |= {"num_layers": 1, "num_attention_heads": 1}
        return self._prompt(What.SOFT_PROMPT, config, rows, adapt)

    def prefix(self, shape: CacheShape) -> Subject:
        from transformers import DynamicCache

        rows = self._random(self._tokens, shape.layers, 2, shape.heads, shape.head_size)

        def adapt(model: Any) -> Forward:
            def inputs(ids: torch.Tensor) -> dict[str, Any]:
                cache = DynamicCache()
                for layer, pair in enumerate(rows.permute(1, 2, 3, 0, 4).to(model.dtype)):
                    pair = pair[..., : _head_size(model, layer)]
                    cache.update(pair[:1], pair[1:], layer)
                mask = torch.ones(1, len(rows) + ids.shape[1], dtype=torch.long)
                return {"input_ids": ids, "attention_mask": mask, "past_key_values": cache}

            return Forward(model, inputs)

        config = {"peft_type": "PREFIX_TUNING", "num_layers": shape.layers}
        config |= {"num_attention_heads": shape.heads, "token_dim": shape.heads * shape.head_size}
        return self._prompt(What.PREFIX, config, rows.flatten(1), adapt)

    def _factors(self, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        *stack, outputs, inputs = weight.shape
        size = (_STRENGTH * float(weight.std()) / self._rank**0.5) ** 0.5
        a, b = self._random(*stack, self._rank, inputs), self._random(*stack, outputs, self._rank)
        return a * size, b * size

    def _lora(self, what: What, options: Any, tensors: Tensors, weights: Tensors) -> Subject:
        def adapt(model: Any) -> Forward:
            # Each gets a parameter of its own, so that a tied head keeps the old embedding.
            for name, weight in weights.items():
                owner, _, leaf = name.rpartition(".")
                own = weight.to(model.get_parameter(name).dtype).contiguous()
                setattr(model.get_submodule(owner), leaf, torch.nn.Parameter(own))
            return Forward(model)

        config = {"peft_type": "LORA", "r": self._rank, "lora_alpha": self._rank, **options}
        keyed = {f"base_model.model.{key}": tensor for key, tensor in tensors.items()}
        return Subject(what, adapt, self._save(what, config, keyed))

    def _prompt(self, what: What, options: Any, rows: torch.Tensor, adapt: Adapt) -> Subject:
        config = {"num_virtual_tokens": len(rows), "num_transformer_submodules": 1, **options}
        return Subject(what, adapt, self._save(what, config, {"prompt_embeddings": rows}))

    def _save(self, what: What, config: Any, tensors: Tensors) -> Path:
        (folder := self._folder / what.name.lower()).mkdir(exist_ok=True)
        (folder / CONFIG_FILE).write_text(json.dumps({"task_type": "CAUSAL_LM", **config}))
        save_file({key: each.contiguous() for key, each in tensors.items()}, folder / WEIGHTS_FILE)
        return folder


def _head_size(model: Any, layer: int) -> int | None:
    """Gemma 4's heads are smaller in some layers than in others."""
    text = model.config.get_text_config()
    return text.per_layer_config[layer].head_dim if text.model_type.startswith("gemma4") else None
