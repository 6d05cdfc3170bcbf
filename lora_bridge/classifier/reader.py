"""Takes a classifier apart: into its head, and an adapter that the other readers know."""

import re
from dataclasses import replace
from pathlib import Path

import msgspec
import torch

from adapter_commons.errors import AdapterError, MisfitError, quote_some
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_commons.identity.checkpoint import bare
from adapter_commons.identity.classes import Classes, ProblemType, numbered_labels
from adapter_commons.identity.encoding import Framing
from adapter_commons.identity.options import MAX_LABELS, Options
from adapter_commons.kind import Reader
from adapter_commons.sources.facts import read_facts
from adapter_commons.sources.peft_folder import PeftConfig, PeftFolder
from adapter_commons.sources.sentence_folder import SentenceFolder
from lora_bridge.classifier.classes import cross_encoder_padding, saved_classes
from lora_bridge.classifier.cross_encoder import saved_problem_type, scoring_tokens
from lora_bridge.classifier.value_head import gives_rewards, read_value_head, value_head_file
from lora_bridge.headless import check_attention, check_hidden_states, without_task

STORED_TYPE, WEIGHT, BIAS = "adapter_server_classifier", "score.weight", "score.bias"
# In the place of a weight: the token whose logit is the score, and any whose logit is subtracted.
TOKENS = "score.tokens"
CLASSES_KEY, FRAMING_KEY = "adapter_server_classes", "adapter_server_framing"
# Only in the config of a head that was saved as a value head, and is exported as one.
VALUE_HEAD_KEY = "adapter_server_value_head"
_NO_CLASSES = {"label_names": None, "problem_type": None}
_SAVED_HEAD = re.compile(r"score\.(?:modules_to_save\.(?:default\.)?)?(weight|bias)")


class _StoredConfig(PeftConfig, frozen=True):
    adapter_server_classes: Classes
    adapter_server_value_head: bool = False
    adapter_server_framing: Framing | None = None


def read_with_head(
    read_rest: Reader, folder: PeftFolder, base: BaseModel, options: Options
) -> CanonicalAdapter:
    """What `read_rest` reads, with the head of a classifier or a reward model if it has one."""
    file, plain = value_head_file(folder.path), options.model_copy(update={"value_head": None})
    if _is_classifier(folder):
        adapter = _read_classifier(read_rest, folder, base, plain if file else options)
        unused = f"it has a head of its own, so its {file and file.name} is not applied"
        return adapter.with_warnings(unused) if file else adapter
    if not file:
        return read_rest(folder, base, options)
    if gives_rewards(file, options):
        return _read_reward_model(read_rest, folder, file, base, plain)
    adapter = read_rest(folder, base, plain)
    warning = (
        f"its trainer's log is that of PPO, so its {file.name} is left out; add it with "
        "value_head=reward if it is a reward model"
    )
    return adapter if options.value_head else adapter.with_warnings(warning)


def read_cross_encoder(
    read_rest: Reader, folder: PeftFolder, saved: SentenceFolder, base: BaseModel, options: Options
) -> CanonicalAdapter:
    check_attention(folder)
    facts = read_facts(folder.path)
    if (tokens := scoring_tokens(saved)) is None:
        rest, tensors = _apart(read_rest, folder, base, options)
        count = len(tensors[WEIGHT])
        classes, _ = saved_classes(folder.path, count, base.checkpoint, options, sees_padding=False)
        if _sees_padding(rest):
            pad, warnings = cross_encoder_padding(saved, base.checkpoint)
            rest, classes = rest.with_warnings(*warnings), replace(classes, pad_token_id=pad)
    elif base.checkpoint.lacks_head:
        raise AdapterError(
            "it scores by the logits of tokens, and the base model was saved without an output "
            "head; serve it on the model that it was trained for"
        )
    else:
        # The task changes nothing in a model that sentence-transformers has built.
        if folder.config(PeftConfig).task_type == "SEQ_CLS":
            folder = without_task(folder, folder.tensors(), base)
        rest = read_rest(folder, base, options.model_copy(update=_NO_CLASSES))
        if max(tokens) >= (max(part.vocabulary for part in rest.stored) or base.vocabulary):
            raise MisfitError(
                f"it scores by token {max(tokens)}, which the model lacks; serve it on the model "
                "that it was trained for"
            )
        tensors = {TOKENS: torch.tensor(tokens).float()}
        classes = Classes(options.label_names or facts.label_names or numbered_labels(1))
    problem = options.problem_type or facts.problem_type
    problem = problem or saved_problem_type(saved, len(classes.label_names))
    head = _canonical(tensors, replace(classes, problem_type=problem), rest.peft_type, base)
    return rest.with_parts(_framed(head, saved.framing))


def _framed(head: CanonicalAdapter, framing: Framing) -> CanonicalAdapter:
    config = {**head.config, FRAMING_KEY: msgspec.to_builtins(framing)}
    return replace(head, config=config, framing=framing)


def _is_classifier(folder: PeftFolder) -> bool:
    """TRL's reward trainer saves the head without naming a task."""
    config = folder.config(PeftConfig)
    if config.task_type not in (None, "CAUSAL_LM") or "score" not in (config.modules_to_save or ()):
        return config.task_type == "SEQ_CLS"
    return any(_SAVED_HEAD.fullmatch(bare(key)) for key in folder.tensors())


def _read_classifier(
    read_rest: Reader, folder: PeftFolder, base: BaseModel, options: Options
) -> CanonicalAdapter:
    rest, head = _apart(read_rest, folder, base, options)
    classes, warnings = saved_classes(
        folder.path, len(head[WEIGHT]), base.checkpoint, options, sees_padding=_sees_padding(rest)
    )
    return rest.with_parts(_canonical(head, classes, rest.peft_type, base)).with_warnings(*warnings)


def _apart(
    read_rest: Reader, folder: PeftFolder, base: BaseModel, options: Options
) -> tuple[CanonicalAdapter, dict[str, torch.Tensor]]:
    head = _take_head(tensors := folder.tensors())
    without_head = without_task(folder, tensors, base)
    return read_rest(without_head, base, options.model_copy(update=_NO_CLASSES)), head


def _sees_padding(rest: CanonicalAdapter) -> bool:
    """Behind a soft prompt, Transformers gets embeddings, and cannot see padding."""
    return rest.kind is not Kind.SOFT_PROMPT


def _read_reward_model(
    read_rest: Reader, folder: PeftFolder, file: Path, base: BaseModel, options: Options
) -> CanonicalAdapter:
    """LLaMA-Factory scores the last token of the input, even if that is its padding token."""
    head = {f"score.{name}": t for name, t in read_value_head(file, folder.max_bytes).items()}
    rest = read_rest(folder, base, options.model_copy(update=_NO_CLASSES))
    classes, _ = saved_classes(folder.path, 1, base.checkpoint, options, sees_padding=False)
    return rest.with_parts(_as_value_head(_canonical(head, classes, rest.peft_type, base)))


def _as_value_head(head: CanonicalAdapter) -> CanonicalAdapter:
    return replace(head, config={**head.config, VALUE_HEAD_KEY: True})


def read_stored_head(folder: PeftFolder, base: BaseModel, options: Options) -> CanonicalAdapter:
    options.allow_only()
    config = folder.config(_StoredConfig)
    if (tensors := folder.tensors()).keys() != {TOKENS}:
        tensors = _take_head(tensors)
    head = _canonical(tensors, config.adapter_server_classes, STORED_TYPE, base)
    if framing := config.adapter_server_framing:
        return _framed(head, framing)
    return _as_value_head(head) if config.adapter_server_value_head else head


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
            "head at random; save it again from AutoModelForSequenceClassification, with score in "
            "modules_to_save"
        )
    return head


def _checked_count(head: dict[str, torch.Tensor], base: BaseModel) -> int:
    check_hidden_states(base)
    count, width = head[WEIGHT].shape
    if width != base.embedding_width or (BIAS in head and head[BIAS].shape != (count,)):
        raise MisfitError(
            f"its head reads {width} values but the base model gives {base.embedding_width}, or "
            "its bias does not fit; serve it on the model that it was trained for"
        )
    for name, tensor in head.items():
        base.check_finite(name, tensor)
    return count


def _canonical(
    head: dict[str, torch.Tensor], classes: Classes, peft_type: str, base: BaseModel
) -> CanonicalAdapter:
    count, names = 1 if TOKENS in head else _checked_count(head, base), classes.label_names
    if not 0 < count <= (most := min(MAX_LABELS, base.vocabulary - 1)):
        raise AdapterError(f"its head has {count} labels; train it with 1 to {most}")
    if not len(names) == len(set(names)) == count:
        raise AdapterError(
            f"its head has {count} labels, but label_names has {len(set(names))} different names; "
            "give one for each, in the order of training"
        )
    if count == 1 and classes.problem_type is ProblemType.SINGLE_LABEL:
        raise AdapterError("its head has one label, which would always win; leave problem_type out")
    config = {"peft_type": STORED_TYPE, CLASSES_KEY: msgspec.to_builtins(classes)}
    return CanonicalAdapter(
        Kind.CLASSIFIER, peft_type, config, head, has_head=True, classes=classes
    )
