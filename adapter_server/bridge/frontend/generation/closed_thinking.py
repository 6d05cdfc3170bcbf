"""Treats an answer as content when its prompt has closed the think block, as a stream does.

vLLM 0.32 looks at the prompt only in a stream. Otherwise it takes all text before the closing mark
for reasoning, and so the whole answer if the template has written that mark already.
"""

from collections.abc import Sequence
from typing import Any

from vllm.parser.abstract_parser import DelegatingParser


class _ReadsThePrompt(DelegatingParser):
    _is_closed = _is_streamed = _is_all_content = False

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        super().set_prompt_token_ids(prompt_token_ids)
        self._is_closed = self.is_reasoning_end(list(prompt_token_ids))

    def parse_delta(self, *args: Any, **options: Any) -> Any:
        if not self._is_streamed and (prompt := options.get("prompt_token_ids")) is not None:
            self._is_streamed, self._is_all_content = True, self.is_reasoning_end(prompt)
        return super().parse_delta(*args, **options)

    def extract_reasoning(self, model_output: str, request: Any) -> tuple[str | None, str | None]:
        reasoning, content = super().extract_reasoning(model_output, request)
        # The closing mark may be that of an earlier turn, and then the model opens a new block.
        start = self.reasoning_parser.reasoning_start_str
        self._is_all_content = bool(
            self._is_closed and reasoning and start and start not in model_output
        )
        return (None, model_output) if self._is_all_content else (reasoning, content)

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        return 0 if self._is_all_content else int(super().count_reasoning_tokens(token_ids))


def reading_the_prompt(parser: Any) -> Any:
    """`parser` is a class, or None. One with a format of its own, as Harmony's, stays as it is."""
    if parser and parser.__base__ is DelegatingParser and parser.reasoning_parser_cls:
        is_composed = parser.parse is DelegatingParser.parse
        return type(parser.__name__, (_ReadsThePrompt, parser), {}) if is_composed else parser
    return parser
