"""Gives tokens the texts that vLLM's logprobs have when a whole prompt is scored.

A character of several tokens belongs to the last of them, so a text depends on those before.
"""

from collections.abc import Sequence
from typing import Any

from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens
from vllm.v1.engine.logprobs import LogprobsProcessor

# The most bytes of a character.
REACH = 4


def texts_at(tokenizer: Any, prompt: Sequence[int], position: int, ids: list[int]) -> list[str]:
    """The text that each of `ids` would have at that position of the prompt."""
    decoder = LogprobsProcessor(tokenizer, None, None, None, None, None)
    before = list(prompt[max(position - REACH, 1) : position])
    return list(decoder._verify_tokens(convert_ids_list_to_tokens(tokenizer, ids), ids, before))
