"""A LoRA's `adapter_config.json`: the rank and scale of each module, and what is refused."""

import math
import re
from collections.abc import Mapping
from typing import TypeVar

from pydantic import FiniteFloat, PositiveInt

from adapter_commons.errors import AdapterError, quote
from adapter_commons.peft_folder import PeftConfig

MERGE_REMEDY = "merge it into the base model with PEFT's merge_and_unload and serve the result"

# With any of these set, PEFT computes something other than `W x + scale * B A x`.
_REFUSED_OPTIONS = {
    "use_dora": MERGE_REMEDY,
    "lora_bias": MERGE_REMEDY,
    "modules_to_save": MERGE_REMEDY,
    "trainable_token_indices": MERGE_REMEDY,
    "target_parameters": MERGE_REMEDY,
    "layer_replication": MERGE_REMEDY,
    "use_bdlora": MERGE_REMEDY,
    "use_qalora": "train it without that option",
    "kasa_config": MERGE_REMEDY,
    "alora_invocation_tokens": "train it without that option",
    "arrow_config": "serve its experts as separate adapters",
}
# The other initialisations also change the base model's weights.
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")

ValueT = TypeVar("ValueT")


class LoraConfig(PeftConfig, frozen=True, extra="allow"):
    # The defaults are PEFT's.
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    init_lora_weights: bool | str = True

    def check_plain(self) -> None:
        if self.task_type not in (None, "CAUSAL_LM"):
            raise AdapterError(
                f"its task_type is {quote(self.task_type)}; train it with task_type='CAUSAL_LM'"
            )
        for option, remedy in _REFUSED_OPTIONS.items():
            if getattr(self, option, None):
                raise AdapterError(f"it uses {option}, which is not plain LoRA; {remedy}")
        init = self.init_lora_weights
        if isinstance(init, str) and init.lower() not in _PLAIN_INITS:
            raise AdapterError(
                f"init_lora_weights={quote(init)} changes the base model's weights; save it with "
                "PEFT's path_initial_model_for_weight_conversion to get a plain LoRA"
            )

    def rank(self, module: str) -> int:
        return _match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = _match(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _match(pattern: Mapping[str, ValueT] | None, module: str, default: ValueT) -> ValueT:
    """As in PEFT, the first key that matches the end of the module's name wins."""
    for key, value in (pattern or {}).items():
        try:
            if re.match(rf"(.*\.)?({key})$", module):
                return value
        except re.error as error:
            raise AdapterError(
                f"the pattern {quote(key)} is not a regular expression ({error}); correct it"
            ) from error
    return default
