"""Gives each tokenizer those of the chosen tool and reasoning parsers whose tokens it has.

An adapter often adds the very tokens, such as `<think>`, that the base model lacks.
"""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from vllm.config.reasoning import ReasoningConfig
from vllm.parser.parser_manager import ParserManager
from vllm.reasoning import ReasoningParserManager

from adapter_server.bridge.contract import frontend as patches
from adapter_server.bridge.frontend.generation.closed_thinking import reading_the_prompt
from adapter_server.bridge.frontend.generation.vocabulary import current_vocabulary

logger = logging.getLogger(__name__)
_TOOLS, _REASONING = "tool_parser_name", "reasoning_parser_name"


def thinking_tokens_optional() -> AbstractContextManager[None]:
    """For the making of the engine's config. Without them, `thinking_token_budget` is refused."""

    def initialize(plain: Any, config: Any, model_config: Any) -> None:
        if config.reasoning_parser:
            # This raises for a name that is unknown.
            ReasoningParserManager.get_reasoning_parser(config.reasoning_parser)
        try:
            plain(config, model_config)
        except Exception:  # Each parser says so in its own way.
            if not config.reasoning_parser:
                raise
            config.reasoning_parser = ""

    return patches.THINKING_TOKENS.during(ReasoningConfig, initialize)


@contextmanager
def parsers_by_tokenizer(state: Any) -> Iterator[None]:
    """For `init_app_state`, which leaves its handlers in `state`."""
    plain = ParserManager.get_parser
    chosen: dict[str, Any] = {}

    def choose(_: Any, **options: Any) -> Any:
        parser, causes = _fitting(plain, options)
        if causes and not chosen:
            logger.warning("%s. Only adapters whose own tokenizer fits get that parser", causes[0])
        chosen.update(options)
        return parser

    def for_request(of_base: Any) -> Any:
        if not (own := current_vocabulary()) or not own.folder:
            return of_base
        if not own.parsers:
            own.parsers.append(_fitting(plain, chosen | {"tokenizer": own.renderer.tokenizer})[0])
        return own.parsers[0]

    with patches.CHOOSE_PARSER.during(ParserManager, choose):
        yield
    for handler in handlers(state):
        for patch in (patches.PARSER, patches.CHAT_PARSER):
            if patch.is_on(handler):
                patch.vary(handler, for_request)


def handlers(state: Any) -> list[Any]:
    """Each of vLLM's objects in an application's state, once."""
    found = {id(value): value for value in state._state.values()}
    return [value for value in found.values() if _is_vllms_handler(value)]


def _is_vllms_handler(value: Any) -> bool:
    homes = ("vllm.entrypoints.", "vllm.renderers.online")
    return any(base.__module__.startswith(homes) for base in type(value).__mro__)


def _fitting(get_parser: Any, options: dict[str, Any]) -> tuple[Any, list[str]]:
    """The parser with as much as works, and why not with more."""
    causes: list[str] = []
    for left_out in ((), (_REASONING,), (_TOOLS,)):
        try:
            return reading_the_prompt(get_parser(**options | dict.fromkeys(left_out))), causes
        except TypeError as error:
            causes.append(str(error).rstrip("."))
    return None, causes
