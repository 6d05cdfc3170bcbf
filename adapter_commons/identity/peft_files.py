"""A config and its tensors, on their way out of the store."""

from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Module:
    """One of those that sentence-transformers runs behind the model."""

    type: str
    config: dict[str, Any]
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)


@dataclass
class PeftFiles:
    config: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    # The type that it was trained as.
    trained_as: str = ""
    # The tensors of a value head, which has a file of its own.
    value_head: dict[str, torch.Tensor] = field(default_factory=dict)
    # For sentence-transformers, if it is an embedder or a reranker.
    modules: list[Module] = field(default_factory=list)
    sentence_settings: dict[str, Any] = field(default_factory=dict)

    def save_whole(self, module: str, parameters: dict[str, torch.Tensor]) -> None:
        """As PEFT saves one of `modules_to_save`."""
        self.config["modules_to_save"] = [*self.config.get("modules_to_save", ()), module]
        is_prompt = "num_virtual_tokens" in self.config
        start = "base_model" if is_prompt else "base_model.model"
        self.tensors |= {f"{start}.{module}.{name}": value for name, value in parameters.items()}
