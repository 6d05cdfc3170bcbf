"""The `adapter_config.json` of each type that becomes a LoRA, and the options that are refused."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, TypeVar

from pydantic import Field, FiniteFloat, NonNegativeInt, StrictInt

from adapter_commons.errors import Reasons, quote
from lora_bridge.targets import TargetsConfig

MERGE_REMEDY = "merge it into the base model with PEFT's merge_and_unload and serve the result"

# With any of these set, PEFT computes or saves something that has no exact form here.
_REFUSED_OPTIONS = {
    "layer_replication": MERGE_REMEDY,
    "use_bdlora": MERGE_REMEDY,
    "use_qalora": "train it without that option",
    "kasa_config": MERGE_REMEDY,
    # The package that came before PEFT's own activated LoRA writes this.
    "invocation_string": (
        "it is an activated LoRA of the older `alora` package, so replace that key with "
        "alora_invocation_tokens, the text's token ids, and check the answers in PEFT"
    ),
    "velora_config": MERGE_REMEDY,
    "monteclora_config": MERGE_REMEDY,
    "arrow_config": "serve its experts as separate adapters",
}

# Tutorials for T5 set it. The weights are the same whatever it says.
_MISTAKEN_TASK = "SEQ_2_SEQ_LM"
# Only the reader of embedders passes on an adapter of this task.
EMBEDDING_TASK = "FEATURE_EXTRACTION"
ValueT = TypeVar("ValueT")
TokenIndices = Annotated[list[NonNegativeInt], Field(min_length=1)]
_Invocation = Annotated[list[Annotated[StrictInt, Field(ge=0)]], Field(max_length=1024)]
Rank = Annotated[int, Field(gt=0, lt=2**31)]


class UpdateConfig(TargetsConfig, frozen=True, extra="allow"):
    """What all these types share. Defaults, here and below, are PEFT's."""

    trainable_token_indices: TokenIndices | dict[str, TokenIndices] | None = None
    ensure_weight_tying: bool = False
    use_dora: bool | None = False
    lora_bias: bool | None = False
    alora_invocation_tokens: _Invocation | None = None
    # Only a stored LoRA has this key; see `lora/towers.py`.
    adapter_server_text_only: bool = False

    def check_supported(self, reasons: Reasons) -> list[str]:
        """Returns warnings."""
        if self.task_type not in (None, "CAUSAL_LM", _MISTAKEN_TASK, EMBEDDING_TASK):
            reasons.add(
                f"its task_type is {quote(self.task_type)}; train it with task_type='CAUSAL_LM', "
                f"'SEQ_CLS' or '{EMBEDDING_TASK}'"
            )
        for option, remedy in _REFUSED_OPTIONS.items():
            if getattr(self, option, None):
                reasons.add(f"it uses {option}, which is not served; {remedy}")
        mistaken = f"its task_type is {_MISTAKEN_TASK}, and is taken for CAUSAL_LM"
        return [mistaken] if self.task_type == _MISTAKEN_TASK else []

    def saves(self, module: str) -> bool:
        """Whether `modules_to_save` has PEFT train a copy of the whole module."""
        return any(f".{module}".endswith(f".{name}") for name in self.modules_to_save or ())

    def tokens_of(self, module: str) -> list[int] | None:
        """The rows of `module` that were trained."""
        indices = self.trainable_token_indices
        if isinstance(indices, dict):
            return next((rows for key, rows in indices.items() if module.endswith(key)), None)
        return indices


class TokensConfig(UpdateConfig, frozen=True):
    token_indices: TokenIndices

    def tokens_of(self, module: str) -> list[int]:
        return self.token_indices


class PatternConfig(UpdateConfig, frozen=True):
    r: Rank = 8
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None

    def rank(self, module: str) -> int:
        return self._match(self.rank_pattern, module, self.r)

    def _match(self, pattern: Mapping[str, ValueT] | None, module: str, default: ValueT) -> ValueT:
        """As in PEFT, the first key that matches the end of the module's name wins."""
        match = self._patterns.match
        name = f"{module}.weight" if self.targets_parameter(f"{module}.weight") else module
        for key, value in (pattern or {}).items():
            listed = _listed_modules(key)
            if name in listed if listed else match("match", key, name, r"(.*\.)?({})$"):
                return value
        return default


@lru_cache(64)
def _listed_modules(key: str) -> frozenset[str]:
    """A stored LoRA's keys list whole names, more than a regular expression may have here."""
    names = key.split("|")
    is_list = all(re.fullmatch(r"\^\w+(\\\.\w+)*", name) for name in names)
    return frozenset(name[1:].replace("\\", "") for name in names if is_list)


class LoraConfig(PatternConfig, frozen=True):
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    init_lora_weights: bool | str = True

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = self._match(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


class LohaConfig(PatternConfig, frozen=True):
    alpha: FiniteFloat = 8

    def scale(self, module: str) -> float:
        return self._match(self.alpha_pattern, module, self.alpha) / self.rank(module)


class AdaloraConfig(UpdateConfig, frozen=True):
    init_r: Rank = 12
    lora_alpha: Annotated[FiniteFloat, Field(gt=0)] = 8
    # Which of a module's `init_r` components pruning has kept.
    rank_pattern: dict[str, list[bool]] | None = None

    def rank(self, module: str) -> int:
        kept = (self.rank_pattern or {}).get(f"{module}.lora_E")
        return self.init_r if kept is None else sum(kept)


class VeraConfig(UpdateConfig, frozen=True):
    r: Rank = 256
    save_projection: bool = True
    projection_prng_key: Annotated[int, Field(ge=0, lt=2**64)] = 0
