"""Has vLLM render a chat whose template runs in a sandbox.

vLLM and Transformers never see that template, since even parsing it can take without limit. They
get a stand-in, and so still do all of their own work around it: they prepare the messages, add the
special tokens, cut the text for `continue_final_message`, and tokenize. The stand-in runs twice.
First it hands us the variables that it was given, and then it writes what the sandbox made of them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from typing import Any

from cachetools import LRUCache
from jinja2 import pass_context
from jinja2.filters import FILTERS
from jinja2.runtime import Context
from vllm.renderers.hf import HfRenderer

from adapter_commons.errors import RequestError, quote
from adapter_commons.identity.adapter import Selection
from adapter_commons.sandbox.pool import JobError, LimitError
from adapter_commons.sandbox.queues import in_turn
from adapter_commons.templates.chat_template import choose
from adapter_commons.templates.template_sandbox import FULL, SANDBOX, render
from adapter_server.bridge.contract import frontend as patches
from adapter_server.bridge.frontend.generation.errors import as_vllm_errors
from adapter_server.http.context import current_tenant
from adapter_server.serving.templates import Templates

_STUDY = "adapter_server.bridge.frontend.generation.template_job:study"
_STUDIES_KEPT = 256
# The filter through which a stand-in calls us, and the variable that has the sandbox's text.
_HOOK = "adapter_server_text"
# vLLM gives each message's content as a list of parts to the first, and as a string to the second.
_TAKES_PARTS = "{% for m in messages %}{% for part in m.content %}{% endfor %}{% endfor %}"
_TAKES_STRINGS = "{{ messages }}"
# vLLM and Transformers look for these words in a template's text.
_TELLING_WORDS = ("content", '"developer"', "'developer'", "reasoning", "thinking")


@dataclass(frozen=True)
class _Template:
    text: str
    # The `model` that it came with. None if it came with the request.
    model: str | None
    takes_parts: bool
    variables: frozenset[str]


class _Variables(BaseException):
    """Ends the stand-in's first run. vLLM would report an `Exception` as the template's fault."""


class SandboxedTemplates:
    """For the requests of one event loop."""

    def __init__(self, stored: Templates) -> None:
        self.stored = stored
        # By the template's hash, since a request's own may be as long as its body.
        self._studies: LRUCache[bytes, tuple[bool, frozenset[str]]] = LRUCache(_STUDIES_KEPT)

    async def own(self, plain: Any, selection: Selection, *, has_tools: bool) -> str | None:
        """The template that comes with these adapters, if any."""
        if not selection.has_chat_template:
            return None
        if not isinstance(plain, HfRenderer):
            raise RequestError(
                "this server's tokenizer cannot use the adapter's chat template; restart with "
                "--tokenizer-mode hf"
            )
        return choose(await self.stored.of(selection), has_tools=has_tools)

    def renderer(self, plain: Any, model: str | None, own: str | None, trusted: str | None) -> Any:
        """A copy of the renderer `plain` that runs every template but `trusted` in the sandbox.

        `own` is the template of `model`, if it has one.
        """

        async def render_messages(messages: Any, params: Any) -> Any:
            text = params.get_apply_chat_template_kwargs().get("chat_template")
            if text is None or text == trusted:
                return await plain.render_messages_async(messages, params)
            with as_vllm_errors():
                if not isinstance(text, str):
                    raise RequestError("chat_template is not a string; give the template's text")
                owner = model if text == own else None
                # It may be the name of one of the tokenizer's templates.
                template = await self._study(plain.get_tokenizer().get_chat_template(text), owner)
                return await self._render_messages(plain, template, messages, params)

        renderer = copy(plain)
        if isinstance(plain, HfRenderer):
            patches.RENDER_MESSAGES.set(renderer, render_messages)
        return renderer

    async def _study(self, text: str, model: str | None) -> _Template:
        key = sha256(text.encode(errors="surrogatepass")).digest()
        if (study := self._studies.get(key)) is None:
            with naming(model):
                takes_parts, variables = await in_turn(
                    current_tenant(), lambda budget: SANDBOX.run(_STUDY, text, **budget), FULL
                )
            study = self._studies[key] = takes_parts, frozenset(variables)
        return _Template(text, model, *study)

    async def _render_messages(
        self, plain: Any, template: _Template, messages: Any, params: Any
    ) -> Any:
        renderer = copy(plain)
        patches.APPLY_TEMPLATE.set(renderer, partial(self._apply, plain, template))
        patches.RENDER_TIMEOUT.set(renderer, lambda rendering: rendering)
        stand_in = _TAKES_PARTS if template.takes_parts else _TAKES_STRINGS
        return await renderer.render_messages_async(
            messages, replace(params, chat_template=stand_in)
        )

    async def _apply(self, plain: Any, template: _Template, *args: Any, **options: Any) -> Any:
        """Takes the place of vLLM's `safe_apply_chat_template`."""
        options["chat_template"] = _stand_in(template, options)

        def run_stand_in(text: str | bool) -> Any:
            return plain._apply_chat_template_async(*args, **options | {_HOOK: text})

        try:
            # This returns only if the tokenizer makes no use of templates.
            return await run_stand_in(False)
        except _Variables as given:
            variables = given.args[0]
        with naming(template.model):
            job = partial(render, template.text, variables)
            text = await in_turn(current_tenant(), job, FULL)
        return await run_stand_in(text)


def _stand_in(template: _Template, options: dict[str, Any]) -> str:
    """It names the same options as the template, since vLLM drops those that are not named."""
    names = ", ".join(sorted(template.variables & options.keys()))
    words = list(_TELLING_WORDS)
    if isinstance(field := options.get("continue_final_message"), str) and field.isidentifier():
        words.append(field)
    found = " ".join(word for word in words if word in template.text)
    return f"{{{{ {_HOOK} | {_HOOK} }}}}{{% set _ = [{names}] %}}{{# {found} #}}"


@pass_context
def _text_or_variables(context: Context, text: object) -> str:
    if isinstance(text, str):
        return text
    given, built_in = context.get_all(), context.environment.globals
    raise _Variables(
        {
            name: value
            for name, value in given.items()
            if name != _HOOK and not (name in built_in and built_in[name] is value)
        }
    )


# Newer Transformers passes only plain data to a template, so this cannot be a variable.
FILTERS[_HOOK] = _text_or_variables


@contextmanager
def naming(model: str | None) -> Iterator[None]:
    try:
        yield
    except JobError as error:
        whose = f"the chat template of {quote(model)}" if model else "the request's chat_template"
        change = "shorten" if isinstance(error, LimitError) else "change"
        raise RequestError(
            f"{whose} {error}; {change} the messages, or correct the template"
        ) from error
