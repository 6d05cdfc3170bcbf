"""Compiles and renders chat templates with Transformers' Jinja. Only a sandbox may call these.

Compiling is no safer than rendering, since Jinja evaluates constant expressions as it compiles.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import meta, nodes
from transformers.utils.chat_template_utils import _compile_jinja_template

# A template may write this many characters, and this many more for each one that it is given.
_OWN_CHARACTERS, _GROWTH = 2**18, 4
_MAX_VARIABLES = 512


def parse(template: str) -> nodes.Template:
    tree: nodes.Template = _compile_jinja_template(template).environment.parse(template)
    return tree


def variables(template: str) -> list[str]:
    """The names that it may take from its caller."""
    names = meta.find_undeclared_variables(parse(template))
    if len(names) > _MAX_VARIABLES:
        raise ValueError(f"it reads {len(names)} variables, over the limit of {_MAX_VARIABLES}")
    return sorted(names)


def render_each(
    template: str, given: Mapping[str, Any], chats: Sequence[object]
) -> list[tuple[str | None, int]]:
    return [render(template, {**given, "messages": chat}) for chat in chats]


def render(template: str, given: Mapping[str, Any]) -> tuple[str | None, int]:
    """The text, or None if it is too long, and the most characters that it may have."""
    limit = _OWN_CHARACTERS + _GROWTH * len(
        json.dumps(given, default=str, ensure_ascii=False, skipkeys=True)
    )
    text: str = _compile_jinja_template(template).render(given)
    if len(text) > limit:
        return None, limit
    # Half a surrogate pair fails here, and not in the tokenizer.
    text.encode()
    return text, limit
