"""The device memory of soft prompts."""

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding


class SoftPromptSlots(VocabParallelEmbedding):
    """An embedding table of `count` slots with `tokens` rows each.

    Every tensor-parallel rank holds it whole, so reading it needs no collective.
    """

    def __init__(self, count: int, tokens: int, width: int, dtype: torch.dtype) -> None:
        super().__init__(count * tokens, width, params_dtype=dtype, padding_size=1, disable_tp=True)
        self._shape = (count, tokens, width)

    def by_slot(self) -> torch.Tensor:
        """The table as `[count, tokens, width]`, sharing its memory."""
        weight: torch.Tensor = self.weight.data
        return weight.view(self._shape)
