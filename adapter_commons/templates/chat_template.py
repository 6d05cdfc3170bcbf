"""The chat template of a tokenizer that was saved beside an adapter."""

import json
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from adapter_commons.errors import AdapterError, TooLargeError, first_complaint
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.sources.peft_folder import read_text
from adapter_commons.sources.peft_layout import (
    CONFIG_FILE,
    MAX_CONFIG_BYTES,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG_FILE,
    TOOL_TEMPLATE_FILE,
)
from adapter_commons.sources.swift import read_swift
from adapter_commons.templates import swift_chats, template_sandbox

# The key under which a stored adapter's config holds its templates.
CONFIG_KEY = "adapter_server_chat_templates"
# Transformers picks the second for a request with tools.
_DEFAULT, _TOOL_USE = "default", "tool_use"


class _Named(BaseModel):
    name: str
    template: str


class _Holder(BaseModel):
    chat_template: str | dict[str, str] | list[_Named] | None = None


class _Stored(BaseModel):
    chat_template: dict[str, str] | None = Field(None, validation_alias=CONFIG_KEY)


def own_templates(folder: Path, base: Checkpoint) -> tuple[dict[str, str], list[str]]:
    """Empty if the base model's write its chats. Then come warnings."""
    saved, swift = _saved_templates(folder, base), read_swift(folder)
    if swift is None:
        return saved, []
    if saved:
        swift = swift.model_copy(update={"template": None})
    prompted = None
    if swift.system and swift.use_chat_template is not False:
        prompted = swift_chats.with_system_prompt(saved or usual_templates(base), swift.system)
    warnings = swift_chats.differences(swift, has_system_prompt=bool(prompted))
    return _checked(prompted, with_trial=False) if prompted else saved, warnings


def _saved_templates(folder: Path, base: Checkpoint) -> dict[str, str]:
    """Empty if it has none, or only a copy of the base model's."""
    if stored := stored_templates(folder):
        # It has no trial, so that an adapter with a costly template can still complete text.
        return _checked(stored, with_trial=False)
    files = {_DEFAULT: folder / TEMPLATE_FILE, _TOOL_USE: folder / TOOL_TEMPLATE_FILE}
    found = {name: read_text(file) for name, file in files.items() if file.is_file()}
    found = found or _from_json(folder / TOKENIZER_CONFIG_FILE, _Holder)
    if not found or found == usual_templates(base):
        return {}
    return _checked(found, with_trial=True)


def usual_templates(base: Checkpoint) -> dict[str, str]:
    return _by_name(getattr(base.tokenizer, "chat_template", None))


def stored_templates(folder: Path) -> dict[str, str]:
    return _from_json(folder / CONFIG_FILE, _Stored)


def choose(templates: Mapping[str, str], *, has_tools: bool) -> str:
    return templates[_TOOL_USE if has_tools and _TOOL_USE in templates else _DEFAULT]


def _from_json(file: Path, schema: type[_Holder | _Stored]) -> dict[str, str]:
    if not file.is_file():
        return {}
    try:
        return _by_name(schema.model_validate_json(read_text(file)).chat_template)
    except ValidationError as error:
        # Only a file that speaks of a template can be hiding one.
        if "chat_template" not in read_text(file):
            return {}
        raise AdapterError(
            f"{file.name} is not valid ({first_complaint(error)}), so its chat template cannot "
            "be read; correct or remove the file"
        ) from error


def _by_name(given: str | dict[str, str] | list[_Named] | None) -> dict[str, str]:
    if isinstance(given, list):
        given = {named.name: named.template for named in given}
    named = given if isinstance(given, dict) else {_DEFAULT: given or ""}
    return {name: named[name] for name in (_DEFAULT, _TOOL_USE) if named.get(name)}


def _checked(templates: dict[str, str], *, with_trial: bool) -> dict[str, str]:
    if not templates.get(_DEFAULT, "").strip():
        raise AdapterError(f"its default chat template is empty; fill or remove {TEMPLATE_FILE}")
    # They go into the stored config, which has a limit of its own.
    if len(json.dumps(templates)) > MAX_CONFIG_BYTES // 4:
        raise TooLargeError(f"its chat template is over {MAX_CONFIG_BYTES // 4} bytes; shorten it")
    for template in templates.values():
        template_sandbox.check(template, with_trial=with_trial)
    return templates
