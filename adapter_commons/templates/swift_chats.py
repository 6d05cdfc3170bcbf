"""Brings an adapter's chats as close to those of its training in ms-swift as a template can."""

import json
from collections.abc import Mapping

from adapter_commons.errors import quote
from adapter_commons.sources.swift import SwiftArguments
from adapter_commons.templates import template_sandbox

# The system message takes the form of the chat's own contents: a text, or a list of parts.
_DEFAULT_SYSTEM = (
    "{{%- if messages and messages[0]['role'] not in {roles} -%}}"
    "{{%- set messages = [{{'role': 'system', 'content': {text} if messages[0]['content'] is "
    "string else [{{'type': 'text', 'text': {text}}}]}}] + messages -%}}"
    "{{%- endif %}}\n"
)
_MARK = "A system prompt."


def with_system_prompt(templates: Mapping[str, str], system: str) -> dict[str, str] | None:
    """They put `system` in front of a chat that has none. None if one takes no system message."""
    if not templates or not all(map(_shows_system_prompt, templates.values())):
        return None
    return {name: _with_default(template, system) for name, template in templates.items()}


def _with_default(template: str, system: str) -> str:
    # vLLM keeps a developer's role only for a template whose text has that word in quotes.
    has_developer = '"developer"' in template or "'developer'" in template
    roles = ["system", "developer"] if has_developer else ["system"]
    text = json.dumps(system, ensure_ascii=False)
    return _DEFAULT_SYSTEM.format(roles=roles, text=text) + template


def _shows_system_prompt(template: str) -> bool:
    contents = ("Hello", [{"type": "text", "text": "Hello"}])
    marked = _with_default(template, _MARK)
    return any(_MARK in template_sandbox.trial_text(marked, content) for content in contents)


def differences(swift: SwiftArguments, *, has_system_prompt: bool) -> list[str]:
    """Warnings of what training did to chats and the server does not."""
    if swift.use_chat_template is False:
        return ["ms-swift trained it without a chat template; send its prompts as completions"]
    warnings = []
    if swift.template and swift.template_backend != "jinja":
        warnings.append(
            f"ms-swift trained it with its own template {quote(swift.template)}, which it does not "
            "save; if that writes chats otherwise than the model's, put a matching "
            "chat_template.jinja into its folder"
        )
    if swift.system and not has_system_prompt:
        warnings.append(
            f"it was trained with the system prompt {quote(swift.system)}, but the chat template "
            "takes none; put that text in front of the first message"
        )
    if swift.response_prefix:
        warnings.append(
            f"ms-swift starts its answers with {quote(swift.response_prefix)}; send that as the "
            "last message, with continue_final_message"
        )
    return warnings
