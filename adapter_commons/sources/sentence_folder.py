"""Reads the settings that sentence-transformers saves, and refuses what cannot be reproduced."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, JsonValue, PositiveInt, TypeAdapter

from adapter_commons.errors import AdapterError, TooLargeError, quote, quote_some
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.identity.encoding import Framing, Similarity
from adapter_commons.sources import peft_layout as layout
from adapter_commons.sources.peft_folder import PeftFolder, read_text, validating

SchemaT = TypeVar("SchemaT")
ELSEWHERE = "run it with sentence-transformers"
# They are kept in the catalog.
_MAX_FRAMING_BYTES = 2**15
# What each task of the first module must output.
OUTPUTS = {
    "feature-extraction": "last_hidden_state",
    "sequence-classification": "logits",
    "text-generation": "logits",
}
# Without one of these, its prompts or its length would silently be others.
_SAVED_WITH_ADAPTERS = (
    *(layout.MODULES_FILE, layout.FIRST_MODULE_FILE),
    *(layout.SENTENCE_SETTINGS_FILE, layout.TOKENIZER_CONFIG_FILE),
)
_Name = Annotated[str, Field(min_length=1, max_length=128)]


class _Module(BaseModel):
    path: str
    type: str


class _Modality(BaseModel):
    method: str
    method_output_name: JsonValue
    format: Literal["flat", "structured"] | None = None


class _Cutting(BaseModel, extra="allow"):
    max_length: PositiveInt | None = None
    truncation: Literal[True, False, "longest_first", "do_not_truncate"] | None = None
    padding: JsonValue = None
    padding_side: JsonValue = None
    pad_to_multiple_of: JsonValue = None

    @property
    def pads_alone(self) -> bool:
        return self.padding == "max_length" or bool(self.pad_to_multiple_of)


class _Template(_Cutting):
    restore_suffix: bool = True


class _Processing(BaseModel, extra="allow"):
    text: _Cutting = _Cutting()
    chat_template: _Template = _Template()


class _FirstModule(BaseModel, extra="allow"):
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, _Modality] = {}
    processing_kwargs: _Processing = _Processing()
    max_seq_length: PositiveInt | None = None
    module_output_name: JsonValue = None
    unpad_inputs: JsonValue = None


class _Tokenizer(BaseModel):
    # Transformers writes 1e30 for no limit.
    model_max_length: Annotated[float, Field(ge=1)] | None = None
    truncation_side: Literal["left", "right"] = "right"
    chat_template: JsonValue = None


class ModelSettings(BaseModel):
    model_type: str = "SentenceTransformer"
    prompts: dict[_Name, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None
    similarity_fn_name: Similarity | None = None


@dataclass(frozen=True)
class SentenceFolder:
    path: Path
    task: str
    # The type and the subfolder of each module behind the first.
    modules: list[tuple[str, str]]
    settings: ModelSettings
    framing: Framing
    # Whether even an input without a batch is padded. That changes no vector.
    pads_alone: bool

    @property
    def is_reranker(self) -> bool:
        return self.settings.model_type == "CrossEncoder"

    def has(self, name: str) -> bool:
        return name in layout.SENTENCE_FILES and (self.path / name).is_file()

    def file(self, name: str) -> Path:
        """One of a module's files."""
        if name not in layout.SENTENCE_FILES:
            raise AdapterError(
                f"its {layout.MODULES_FILE} leads to {quote(name)}, which is not read; save it "
                "again with sentence-transformers, with at most 6 modules"
            )
        if not (self.path / name).is_file():
            raise AdapterError(
                f"it lacks {name}; give the whole folder as sentence-transformers saves it, with "
                f"safetensors. In an upload, that file needs filename={name}"
            )
        return self.path / name

    def config(self, subfolder: str, schema: type[SchemaT]) -> SchemaT:
        self.file(name := f"{subfolder}/config.json")
        return _parsed(self.path, name, schema)


def read_sentence_folder(folder: Path, base: Checkpoint) -> SentenceFolder | None:
    """None unless sentence-transformers has saved `folder`."""
    if not any((folder / name).is_file() for name in layout.SENTENCE_FILES):
        return None
    # Whole models are often published without some, as Qwen3-Embedding is.
    is_adapter = (folder / layout.CONFIG_FILE).is_file()
    for name in _SAVED_WITH_ADAPTERS if is_adapter else [layout.MODULES_FILE]:
        if not (folder / name).is_file():
            raise _missing(name)
    modules = [
        (_short_type(each), each.path)
        for each in _parsed(folder, layout.MODULES_FILE, list[_Module])
    ]
    if modules[:1] != [("Transformer", "")]:
        found = quote(modules[0][0]) if modules else "missing"
        raise AdapterError(
            f"its first module is {found}, not a Transformer at its top; {ELSEWHERE}"
        )
    first = _parsed(folder, layout.FIRST_MODULE_FILE, _FirstModule)
    settings = _parsed(folder, layout.SENTENCE_SETTINGS_FILE, ModelSettings)
    if settings.model_type not in ("SentenceTransformer", "CrossEncoder"):
        raise AdapterError(
            f"it is a {quote(settings.model_type)}, which is not served; {ELSEWHERE}"
        )
    _check_first(first)
    # An export lists all the prompts that it was served with.
    if settings.model_type != "CrossEncoder" and not (folder / layout.FACTS_FILE).is_file():
        settings.prompts = {"query": "", "document": ""} | settings.prompts
    framing = _framing(first, settings, tokenizer := _tokenizer(folder, base), base)
    has_template = tokenizer.chat_template or (folder / layout.TEMPLATE_FILE).is_file()
    if is_adapter and framing.messages and not has_template:
        raise _missing(layout.TEMPLATE_FILE)
    later = [module for module in modules[1:] if module[0] != "Dropout"]
    processing = first.processing_kwargs
    pads = processing.text.pads_alone or processing.chat_template.pads_alone
    return SentenceFolder(folder, first.transformer_task, later, settings, framing, pads)


def reloading_warnings(folder: PeftFolder) -> list[str]:
    is_dora = json.loads(folder.config_text).get("use_dora")
    if not (is_dora and (folder.path / layout.MODULES_FILE).is_file()):
        return []
    return [
        "it is served as it was trained, but sentence-transformers drops a DoRA's magnitudes when "
        "it loads the folder; do not mix its answers with the server's"
    ]


def _missing(name: str) -> AdapterError:
    return AdapterError(
        f"sentence-transformers saved it, but its {name} is missing; give the whole folder"
    )


def _parsed(folder: Path, name: str, schema: type[SchemaT]) -> SchemaT:
    text = read_text(folder / name) if (folder / name).is_file() else "{}"
    with validating(name, "correct it, or save the model again"):
        return TypeAdapter(schema).validate_json(text)


def _short_type(module: _Module) -> str:
    if not module.type.startswith("sentence_transformers."):
        raise AdapterError(
            f"its module {quote(module.type)} is its own code, which never runs here; {ELSEWHERE}"
        )
    return module.type.rpartition(".")[2]


def _check_first(first: _FirstModule) -> None:
    processing, others = first.processing_kwargs, first.model_extra or {}
    for key in ("config_args", "config_kwargs", "model_args", "model_kwargs"):
        check_is_causal(others.get(key))
    unknown = [key for key, value in (others | (processing.model_extra or {})).items() if value]
    unknown += processing.text.model_extra or ()
    # The others are the template's own variables.
    acting = {"chat_template", "continue_final_message", "messages", "conversation", "tokenize"}
    unknown += acting.intersection(processing.chat_template.model_extra or ())
    if unknown:
        raise AdapterError(
            f"its {layout.FIRST_MODULE_FILE} sets {quote_some(unknown)}, which is not served; "
            f"{ELSEWHERE}"
        )
    if (output := OUTPUTS.get(first.transformer_task)) is None:
        raise AdapterError(f"its task {quote(first.transformer_task)} is not served; {ELSEWHERE}")
    for each in filter(None, map(first.modality_config.get, ("text", "message"))):
        if (each.method, each.method_output_name) != ("forward", output):
            raise AdapterError(
                f"it reads {quote(each.method_output_name)} of the model's {quote(each.method)}, "
                f"and only {output} is served; {ELSEWHERE}"
            )


def check_is_causal(config: Any) -> None:
    if isinstance(config, dict) and bidirectional_setting(config):
        raise bidirectional()


def bidirectional_setting(config: dict[str, Any]) -> str | None:
    """What in a model's config turns that attention on, for a message."""
    if config.get("is_causal") is False:
        return "is_causal is false"
    if config.get("use_bidirectional_attention") in (True, "all"):
        return "use_bidirectional_attention is set"
    return None


def bidirectional() -> AdapterError:
    return AdapterError(
        "it uses bidirectional attention, and this engine's attention is causal; train it with "
        f"causal attention, or {ELSEWHERE}"
    )


def _tokenizer(folder: Path, base: Checkpoint) -> _Tokenizer:
    if (folder / layout.TOKENIZER_CONFIG_FILE).is_file() or base.plain_tokenizer is None:
        return _parsed(folder, layout.TOKENIZER_CONFIG_FILE, _Tokenizer)
    return _Tokenizer.model_validate(base.plain_tokenizer, from_attributes=True)


def _framing(
    first: _FirstModule, settings: ModelSettings, tokenizer: _Tokenizer, base: Checkpoint
) -> Framing:
    prompts = {name: text or "" for name, text in settings.prompts.items()}
    if settings.default_prompt_name not in (None, *prompts):
        raise AdapterError(
            f"its default_prompt_name {quote(settings.default_prompt_name)} is none of its "
            f"prompts; correct {layout.SENTENCE_SETTINGS_FILE}"
        )
    message, template = first.modality_config.get("message"), first.processing_kwargs.chat_template
    if message and not message.format:
        raise AdapterError(
            f"its {layout.FIRST_MODULE_FILE} gives messages no format; save the model again"
        )
    template = template if message else _Template()
    variables = json.dumps(template.model_extra, sort_keys=True)
    if len(json.dumps(prompts) + variables) > _MAX_FRAMING_BYTES:
        raise TooLargeError(f"its prompts are over {_MAX_FRAMING_BYTES} bytes; shorten them")
    return Framing(
        prompts=tuple(sorted(prompts.items())),
        default_prompt_name=settings.default_prompt_name,
        max_tokens=_max_tokens(first, template, tokenizer, base),
        truncation_side=tokenizer.truncation_side,
        messages=message.format if message else None,
        variables=variables,
        keeps_ending=template.restore_suffix,
    )


def _max_tokens(
    first: _FirstModule, template: _Template, tokenizer: _Tokenizer, base: Checkpoint
) -> int | None:
    text = first.processing_kwargs.text
    truncation = text.truncation if template.truncation is None else template.truncation
    if truncation in (False, "do_not_truncate"):
        return None
    positions = getattr(base.config, "max_position_embeddings", None) or -1
    limits = (tokenizer.model_max_length or -1, positions)
    usual = min((int(limit) for limit in limits if 0 < limit < 2**31), default=None)
    return template.max_length or text.max_length or first.max_seq_length or usual
