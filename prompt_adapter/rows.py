"""What all six prompt-learning types share: one row of numbers for each virtual token."""

from typing import Annotated

import torch
from pydantic import Field

from adapter_commons.errors import AdapterError, quote, quote_some
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.sources.peft_folder import PeftConfig

# PEFT evaluates encoders, projections and CPT's delta when it saves, so rows are all that is left.
ROWS_KEY = "prompt_embeddings"


class PromptConfig(PeftConfig, frozen=True):
    num_virtual_tokens: Annotated[int, Field(gt=0)]

    def check_supported(self) -> None:
        if self.task_type != "CAUSAL_LM":
            raise AdapterError(
                f"its task_type is {quote(self.task_type)}; train it with task_type='CAUSAL_LM' "
                "or 'SEQ_CLS'"
            )


def take_rows(
    tensors: dict[str, torch.Tensor], config: PromptConfig, base: BaseModel
) -> torch.Tensor:
    """`[virtual tokens, width]`, which must be the last of `tensors`."""
    if ROWS_KEY not in tensors:
        raise AdapterError(f"it has no tensor {ROWS_KEY!r}; save it again with PEFT")
    if extra := tensors.keys() - {ROWS_KEY}:
        raise AdapterError(
            f"it also changes the base model ({quote_some(extra)}); train it without "
            "modules_to_save and without a resized vocabulary"
        )
    rows = tensors[ROWS_KEY]
    if rows.ndim != 2 or len(rows) != config.num_virtual_tokens:
        raise AdapterError(
            f"its config says {config.num_virtual_tokens} virtual tokens but its tensor has shape "
            f"{list(rows.shape)}; use the config and the weights of one training run"
        )
    if len(rows) + 2 > base.max_model_len:
        raise AdapterError(
            f"its {len(rows)} virtual tokens leave no room for text in a context of "
            f"{base.max_model_len}; restart with a larger --max-model-len"
        )
    return rows
