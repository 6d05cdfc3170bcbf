"""Finds a classifier's labels, kind of problem and padding token in the files beside it."""

from pathlib import Path

from pydantic import BaseModel

from adapter_commons.errors import AdapterError
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.identity.classes import Classes, ProblemType, numbered_labels
from adapter_commons.identity.options import Options
from adapter_commons.sources.facts import read_facts
from adapter_commons.sources.peft_folder import validating
from adapter_commons.sources.peft_layout import FACTS_FILE, FIRST_MODULE_FILE, MODEL_CONFIG_FILE
from adapter_commons.sources.sentence_folder import SentenceFolder
from adapter_commons.sources.swift import read_swift
from adapter_commons.tokenizer.files import read_json
from adapter_commons.tokenizer.padding import base_pad_token, saved_pad_token


class _TextConfig(BaseModel):
    pad_token_id: int | None = None


class _ModelConfig(_TextConfig):
    id2label: dict[int, str | int] | None = None
    problem_type: ProblemType | None = None
    text_config: _TextConfig | None = None


def saved_classes(
    folder: Path, count: int, base: Checkpoint, options: Options, *, sees_padding: bool
) -> tuple[Classes, list[str]]:
    """An option wins over an export's facts, and those over a `config.json`. Then come warnings."""
    facts, config, swift = read_facts(folder), _read_config(folder), read_swift(folder)
    if facts.label_names and not options.label_names:
        _check_count(FACTS_FILE, list(dict.fromkeys(facts.label_names)), count)
    names = options.label_names or facts.label_names or _labels(config, count)
    problem = options.problem_type or facts.problem_type or config.problem_type
    problem = problem or (swift.problem_type if swift else None)
    if not sees_padding:
        return Classes(names, problem), []
    if "pad_token_id" in facts.model_fields_set:
        return Classes(names, problem, facts.pad_token_id), []
    pad, warnings = _pad_token(folder, config, base)
    return Classes(names, problem, pad), warnings


def cross_encoder_padding(saved: SentenceFolder, base: Checkpoint) -> tuple[int | None, list[str]]:
    """Unlike `Trainer`, sentence-transformers leaves the model its own padding token."""
    if "pad_token_id" in (facts := read_facts(saved.path)).model_fields_set:
        return facts.pad_token_id, []
    usual, of_tokenizer = base_pad_token(base), saved_pad_token(saved.path, base)
    if of_tokenizer in (None, usual):
        return usual, []
    pads = f"its tokenizer pads with token {of_tokenizer} and the base model with {usual}"
    if saved.pads_alone:
        raise AdapterError(
            f"{pads}, so sentence-transformers scores its own padding; remove the padding from "
            f"processing_kwargs in {FIRST_MODULE_FILE}"
        )
    return usual, [
        f"{pads}, and only that is what sentence-transformers skips when it has loaded the folder; "
        f"an input that ends with token {of_tokenizer} may score otherwise than in training"
    ]


def _read_config(folder: Path) -> _ModelConfig:
    with validating(MODEL_CONFIG_FILE):
        return _ModelConfig.model_validate(read_json(folder / MODEL_CONFIG_FILE))


def _labels(config: _ModelConfig, count: int) -> tuple[str, ...]:
    given = config.id2label or {}
    # A copy of the base model's config has two numbered labels, whatever the head's size.
    if all(name == f"LABEL_{at}" for at, name in given.items()):
        return numbered_labels(count)
    names = [str(given[at]) for at in range(len(given)) if at in given]
    _check_count(MODEL_CONFIG_FILE, list(dict.fromkeys(names)), count)
    with validating(MODEL_CONFIG_FILE):
        return Options.model_validate({"label_names": names}).label_names or ()


def _check_count(file: str, names: list[str], count: int) -> None:
    if len(names) != count:
        raise AdapterError(
            f"its head has {count} labels, but {file} has {len(names)} different names; correct "
            "that file, or give label_names"
        )


def _pad_token(
    folder: Path, config: _ModelConfig, base: Checkpoint
) -> tuple[int | None, list[str]]:
    """Transformers' `Trainer` gives the model its tokenizer's padding token before it trains.

    So a saved config overrules the tokenizer only where it differs from the base model's.
    """
    usual, of_tokenizer = base_pad_token(base), saved_pad_token(folder, base)
    of_config = (config.text_config or config).pad_token_id
    choices = (of_config if of_config != usual else None, of_tokenizer, usual)
    pad = next((token for token in choices if token is not None), None)
    if None in (of_config, of_tokenizer) or of_config == of_tokenizer:
        return pad, []
    return pad, [
        f"its {MODEL_CONFIG_FILE} pads with token {of_config} and its tokenizer with "
        f"{of_tokenizer}; {pad} is used, so correct the files if training used the other"
    ]
