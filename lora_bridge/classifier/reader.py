"""Takes a classifier apart: into its head, and an adapter that the other readers know."""

import json
import re
from dataclasses import dataclass

import msgspec
import torch
from torch.nn.functional import pad

from adapter_commons.errors import AdapterError, MisfitError, quote_some
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.checkpoint import bare
from adapter_commons.identity.classes import Classes, ProblemType
from adapter_commons.identity.options import MAX_LABELS, Options
from adapter_commons.kind import Reader
from adapter_commons.sources.peft_folder import PeftConfig, PeftFolder
from adapter_commons.tokenizer.padding import saved_pad_token
from lora_bridge.factors import EMBEDDING, HEAD

STORED_TYPE, WEIGHT, BIAS = "adapter_server_classifier", "score.weight", "score.bias"
_CLASSES_KEY = "adapter_server_classes"
# PEFT puts all of these into `modules_to_save`. Causal models have the first.
_HEAD_NAMES = ("score", "classifier", "pre_classifier")
_SAVED_HEAD = re.compile(r"score\.(?:modules_to_save\.(?:default\.)?)?(weight|bias)")
_SAVED_EMBEDDING = re.compile(rf"{EMBEDDING}\.(?:token_adapter\.)?(?:base_layer\.)?weight")


@dataclass(frozen=True)
class _Rest(PeftFolder):
    held: dict[str, torch.Tensor]

    def tensors(self) -> dict[str, torch.Tensor]:
        return self.held


class _StoredConfig(PeftConfig, frozen=True):
    adapter_server_classes: Classes


def is_classifier(folder: PeftFolder) -> bool:
    """TRL's reward trainer saves the head without naming a task."""
    config = folder.config(PeftConfig)
    if config.task_type not in (None, "CAUSAL_LM") or "score" not in (config.modules_to_save or ()):
        return config.task_type == "SEQ_CLS"
    return any(_SAVED_HEAD.fullmatch(bare(key)) for key in folder.tensors())


def read_classifier(
    read_rest: Reader, folder: PeftFolder, base: BaseModel, options: Options
) -> CanonicalAdapter:
    tensors, config = folder.tensors(), folder.config(PeftConfig)
    head = _take_head(tensors)
    whole = [name for name in config.modules_to_save or () if name not in _HEAD_NAMES]
    fields = json.loads(folder.config_text) | {"task_type": "CAUSAL_LM", "modules_to_save": whole}
    tensors |= _unused_rows(tensors, base)
    rest = read_rest(
        _Rest(folder.path, json.dumps(fields), folder.max_bytes, tensors),
        base,
        options.model_copy(update={"label_names": None, "problem_type": None}),
    )
    names = options.label_names or [f"LABEL_{at}" for at in range(len(head[WEIGHT]))]
    # Behind a soft prompt, Transformers gets embeddings, and cannot see padding.
    padding = None if rest.kind is Kind.SOFT_PROMPT else _pad_token(folder, base)
    classes = Classes(tuple(names), options.problem_type, padding)
    return rest.with_parts(_canonical(head, classes, rest.peft_type, base))


def read_stored_head(folder: PeftFolder, base: BaseModel, options: Options) -> CanonicalAdapter:
    options.allow_only()
    classes = folder.config(_StoredConfig).adapter_server_classes
    return _canonical(_take_head(folder.tensors()), classes, STORED_TYPE, base)


def _take_head(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    own = {bare(key): tensors.pop(key) for key in [*tensors] if bare(key).startswith("score.")}
    if factors := [name for name in own if "lora_" in name]:
        raise AdapterError(
            f"it has a LoRA on its head ({quote_some(factors)}), which starts out random; train it "
            "with task_type='SEQ_CLS', and without score in target_modules"
        )
    head = {f"score.{m[1]}": own[m[0]] for m in map(_SAVED_HEAD.fullmatch, own) if m}
    if WEIGHT not in head or head[WEIGHT].ndim != 2:
        raise AdapterError(
            f"its task_type is 'SEQ_CLS', but it has no matrix {WEIGHT}, so PEFT would draw its "
            "head at random; save it again from AutoModelForSequenceClassification"
        )
    return head


def _unused_rows(tensors: dict[str, torch.Tensor], base: BaseModel) -> dict[str, torch.Tensor]:
    """A classifier that adds a token has no `lm_head` to save a row of, and needs none."""
    sizes = [len(rows) for key, rows in tensors.items() if _SAVED_EMBEDDING.fullmatch(bare(key))]
    added = max(sizes, default=0) - base.vocabulary
    if added <= 0 or base.checkpoint.tied:
        return {}
    return {f"{HEAD}.weight": pad(base.checkpoint.weight(HEAD), (0, 0, 0, added))}


def _pad_token(folder: PeftFolder, base: BaseModel) -> int | None:
    """A model that names none must be given one to train on batches: that of the tokenizer."""
    config = base.checkpoint.config
    named = getattr(config and config.get_text_config(), "pad_token_id", None)
    return saved_pad_token(folder.path, base.checkpoint) if named is None else int(named)


def _canonical(
    head: dict[str, torch.Tensor], classes: Classes, peft_type: str, base: BaseModel
) -> CanonicalAdapter:
    (count, width), names = head[WEIGHT].shape, classes.label_names
    if width != base.embedding_width or (BIAS in head and head[BIAS].shape != (count,)):
        raise MisfitError(
            f"its head reads {width} values but the base model gives {base.embedding_width}, or "
            "its bias does not fit; serve it on the model that it was trained for"
        )
    if not 0 < count <= (most := min(MAX_LABELS, base.vocabulary - 1)):
        raise AdapterError(f"its head has {count} labels; train it with 1 to {most}")
    if not len(names) == len(set(names)) == count:
        raise AdapterError(
            f"its head has {count} labels, but label_names has {len(set(names))} different names; "
            "give one for each, in the order of training"
        )
    if count == 1 and classes.problem_type is ProblemType.SINGLE_LABEL:
        raise AdapterError("its head has one label, which would always win; leave problem_type out")
    for name, tensor in head.items():
        base.check_finite(name, tensor)
    config = {"peft_type": STORED_TYPE, _CLASSES_KEY: msgspec.to_builtins(classes)}
    return CanonicalAdapter(
        Kind.CLASSIFIER, peft_type, config, head, has_head=True, classes=classes
    )
