"""What classifiers and embedders share: they read the hidden states, and not `lm_head`."""

import json
import re
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from adapter_commons.errors import AdapterError
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.checkpoint import bare
from adapter_commons.sources.peft_folder import PeftConfig, PeftFolder
from adapter_commons.sources.peft_layout import MODEL_CONFIG_FILE
from adapter_commons.sources.sentence_folder import bidirectional, check_is_causal
from adapter_commons.tokenizer.files import read_json
from lora_bridge.config import EMBEDDING_TASK
from lora_bridge.factors import EMBEDDING, HEAD
from lora_bridge.lora.activation import check_not_activated

# PEFT puts all of these into a classifier's `modules_to_save`. Causal models have the first.
_HEAD_NAMES = ("score", "classifier", "pre_classifier")
_SAVED_EMBEDDING = re.compile(rf"{EMBEDDING}\.(?:token_adapter\.)?(?:base_layer\.)?weight")
# For these, vLLM and Transformers draw the line between the model and its head in different places.
_OTHER_HIDDEN_STATES = ("minicpm3", "kimi_linear")
# In the name of the model's class, which PEFT records, these mark attention in both directions.
_BIDIRECTIONAL = ("bidirectional", "llm2vec", "bimodel", "biformntp", "encodermodel")


@dataclass(frozen=True)
class _Rest(PeftFolder):
    held: dict[str, torch.Tensor]

    def tensors(self) -> dict[str, torch.Tensor]:
        return self.held


def without_task(
    folder: PeftFolder, tensors: dict[str, torch.Tensor], base: BaseModel, *, is_bare: bool = False
) -> PeftFolder:
    """The adapter as the readers of causal ones take it. `is_bare` if its model had no head."""
    fields, config = json.loads(folder.config_text), folder.config(PeftConfig)
    check_not_activated(fields)
    whole = [name for name in config.modules_to_save or () if name not in _HEAD_NAMES]
    task = EMBEDDING_TASK if is_bare and "num_virtual_tokens" not in fields else "CAUSAL_LM"
    text = json.dumps(fields | {"task_type": task, "modules_to_save": whole})
    return _Rest(folder.path, text, folder.max_bytes, _unused_rows(tensors, base) | tensors)


def _unused_rows(tensors: dict[str, torch.Tensor], base: BaseModel) -> dict[str, torch.Tensor]:
    """An adapter that adds a token has no `lm_head` to save a row of, and needs none."""
    sizes = [len(rows) for key, rows in tensors.items() if _SAVED_EMBEDDING.fullmatch(bare(key))]
    added = max(sizes, default=0) - base.vocabulary
    if added <= 0 or base.checkpoint.tied or any(bare(key).startswith(HEAD) for key in tensors):
        return {}
    return {f"{HEAD}.weight": pad(base.checkpoint.weight(HEAD), (0, 0, 0, added))}


def check_attention(folder: PeftFolder) -> None:
    config = read_json(folder.path / MODEL_CONFIG_FILE)
    for each in (config, config.get("text_config")):
        check_is_causal(each)
    classes = str([json.loads(folder.config_text).get("auto_mapping"), config.get("auto_map")])
    if any(word in classes.lower() for word in _BIDIRECTIONAL):
        raise bidirectional()


def check_hidden_states(base: BaseModel) -> None:
    own_classes = base.checkpoint.saved_config.get("auto_map") or ()
    if "AutoModel" in own_classes and base.checkpoint.sentence_folder:
        raise AdapterError(
            "the base model embeds with code of its own, whose attention may be bidirectional; "
            "run it with sentence-transformers"
        )
    if base.model_type in _OTHER_HIDDEN_STATES:
        raise AdapterError(
            f"it reads the last hidden states, and for {base.model_type} vLLM's are not those of "
            "Transformers; run it with Transformers, or train it on another base model"
        )
