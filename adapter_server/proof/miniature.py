"""A small model with random weights, saved as a real one is."""

import json
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from adapter_server.proof.shrinking import Settings, load

_NOISE = 0.2


class IncomparableError(Exception):
    """Says why a model cannot be compared with Transformers."""


@dataclass(frozen=True)
class Design:
    """All that decides a miniature."""

    # Transformers' class.
    model_class: Any
    settings: Settings
    context: int
    dtype: torch.dtype

    @cached_property
    def config(self) -> Any:
        return load(self.settings, self.model_class.config_class)


class Miniature:
    def __init__(self, design: Design, folder: Path) -> None:
        """Saves it into `folder`. Its weights are the same in every dtype and on every machine."""
        self.design, self.folder = design, folder
        config = load(design.settings, design.model_class.config_class)
        with torch.random.fork_rng(devices=()):
            torch.manual_seed(0)
            model = design.model_class._from_config(
                config, dtype=torch.float32, **plain_kernels(config)
            )
            _randomise(model)
        model.to(design.dtype).save_pretrained(folder)
        # Transformers would fill in its defaults, which vLLM's may differ from.
        (folder / "config.json").write_text(json.dumps(design.settings))
        self.model = self.loaded(torch.float32)

    def loaded(self, dtype: torch.dtype) -> Any:
        config = load(self.design.settings, self.design.model_class.config_class)
        options = {"config": config, "dtype": dtype, "use_kernels": False, **plain_kernels(config)}
        return self.design.model_class.from_pretrained(self.folder, **options).eval()

    @cached_property
    def ends(self) -> list[str]:
        """The names of the embedding and of the output head."""
        names = {module: name for name, module in self.model.named_modules()}
        return [names[self.model.get_input_embeddings()], names[self.model.get_output_embeddings()]]

    @cached_property
    @torch.no_grad()
    def linear_layers(self) -> list[str]:
        """The inner ones that a text passes. PEFT never reaches one whose weight is only read."""
        called: dict[str, None] = {}
        hooks = [
            module.register_forward_hook(lambda *_, name=name: called.setdefault(name))
            for name, module in self.model.named_modules()
            if isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"
        ]
        self.model(input_ids=torch.arange(3, 11)[None], use_cache=False)
        for hook in hooks:
            hook.remove()
        return [name for name in called if name not in self.ends]


def plain_kernels(config: Any) -> dict[str, str]:
    """The default attention leaves out soft caps, and the default experts need aligned widths."""
    # Falcon's plain attention adds ALiBi twice.
    attention = "sdpa" if config.model_type == "falcon" else "eager"
    return {"attn_implementation": attention, "experts_implementation": "eager"}


def shallow_copy(model: torch.nn.Module) -> torch.nn.Module:
    """It has modules of its own, and shares the weights."""
    return deepcopy(model, {id(weight): weight for weight in model.parameters()})


@torch.no_grad()
def _randomise(model: Any) -> None:
    """A new model's norms are 1 and its biases 0, which would hide one that is lost."""
    for name, tensor in {t: (n, t) for n, t in model.state_dict(keep_vars=True).items()}.values():
        if not (tensor.is_floating_point() and tensor.numel()):
            continue
        owner = model.get_submodule(name.rpartition(".")[0])
        if tensor.ndim < 2 or "norm" in type(owner).__name__.lower() or "A_log" in name:
            tensor.add_(torch.randn_like(tensor), alpha=_NOISE)
            continue
        is_turned = type(owner).__name__ == "Conv1D" or getattr(owner, "is_transposed", False)
        tensor.normal_(std=tensor.shape[-2 if is_turned else -1] ** -0.5)
    for attention in (each for each in model.modules() if getattr(each, "scaling", None) == 1):
        # Gemma 3n and 4 leave their scores unscaled, and have learnt a small weight here instead.
        # Without one, each token would attend to a single other, and rounding would decide which.
        if type(attention).__name__.startswith("Gemma"):
            attention.q_norm.weight.mul_(attention.head_dim**-0.5)
