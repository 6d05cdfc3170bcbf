"""How chats are rendered outside of vLLM's own routes."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from vllm.renderers.chat_utils import load_chat_template


@dataclass(frozen=True)
class ChatStyle:
    engine_template: str | None
    content_format: str
    variables: Mapping[str, Any]
    # A call's template wins over an adapter's, and that over the engine's.
    chosen_template: str | None = None

    @classmethod
    def of(cls, flags: Namespace) -> "ChatStyle":
        template = load_chat_template(flags.chat_template)
        variables = flags.default_chat_template_kwargs or {}
        return cls(template, flags.chat_template_content_format, variables)

    def with_variables(self, variables: Mapping[str, Any]) -> "ChatStyle":
        return replace(self, variables={**self.variables, **variables})
