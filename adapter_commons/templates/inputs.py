"""Makes the chats that sentence-transformers makes of a text, or of a query and a document."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from adapter_commons.errors import AdapterError
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.identity.encoding import Framing
from adapter_commons.templates import template_sandbox
from adapter_commons.templates.chat_template import choose, usual_templates

Chat = list[dict[str, Any]]
_PAIR_ROLES = ("query", "document")


def as_chat(texts: Sequence[str], prompt: str, framing: Framing) -> Chat:
    roles = _PAIR_ROLES if texts[1:] else ("user",)
    turns = zip(roles, texts, strict=True)
    return framed([{"role": role, "content": text} for role, text in turns], prompt, framing)


def framed(chat: Chat, prompt: str, framing: Framing) -> Chat:
    """`chat` has plain texts. The prompt comes first, as a system message."""
    chat = [{"role": "system", "content": prompt}, *chat] if prompt else chat
    return [_saying(message, message["content"], framing) for message in chat]


def with_other_texts(chat: Chat, framing: Framing) -> list[Chat]:
    """Two chats like this one. What their tokens end with alike is the template's own ending."""
    return [
        [each if each["role"] == "system" else _saying(each, text, framing) for each in chat]
        for text in ("0", "1 2 3 4")
    ]


def _saying(message: dict[str, Any], text: str | None, framing: Framing) -> dict[str, Any]:
    is_flat = framing.messages == "flat" or text is None
    return message | {"content": text if is_flat else [{"type": "text", "text": text}]}


def variables_of(framing: Framing, tokenizer: Any) -> dict[str, Any]:
    """All that Transformers gives a template, but for the messages."""
    usual = {"add_generation_prompt": False, "tools": None, "documents": None}
    return {
        **getattr(tokenizer, "special_tokens_map", {}),
        **usual,
        **json.loads(framing.variables),
    }


def template_of(own: Mapping[str, str], base: Checkpoint) -> str:
    """The server's `--chat-template` is for chats, and does not count."""
    if not (templates := own or usual_templates(base)):
        raise AdapterError(
            "its texts go through a chat template, but neither it nor the base model has one; give "
            "the whole folder, with its chat_template.jinja"
        )
    return choose(templates, has_tools=False)


def check_template(
    framing: Framing, own: Mapping[str, str], base: Checkpoint, *, of_pairs: bool
) -> None:
    """Refuses a template that would give all inputs the same tokens."""
    template, variables = template_of(own, base), variables_of(framing, base.plain_tokenizer)
    inputs = [("a", "b"), ("c", "b"), ("a", "d")] if of_pairs else [("a",), ("c",)]
    # A template may need a system message.
    prompts = dict(framing.prompts)
    prompt = prompts.get(framing.default_prompt_name or "") or max(prompts.values(), default="")
    chats = [as_chat(texts, prompt, framing) for texts in inputs]
    first, *others = template_sandbox.trial_texts(template, variables, chats)
    if first in others:
        what = "the roles `query` and `document`" if of_pairs else "the role `user`"
        raise AdapterError(f"its chat template leaves out a text; make it write {what}")
