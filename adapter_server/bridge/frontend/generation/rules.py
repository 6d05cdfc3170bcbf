"""Puts into a request those generation settings of an adapter that vLLM has no defaults for."""

import math
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

from vllm.sampling_params import SamplingParams

from adapter_commons.errors import RequestError
from adapter_commons.tokenizer.generation import MAX_BANNED_SEQUENCES, MAX_BANNED_TOKENS, RULE_KEYS
from adapter_server.bridge.contract import frontend as patches


@dataclass(frozen=True)
class Rules:
    stop_strings: tuple[str, ...]
    # The stop strings that are special tokens, which never show in an answer's text.
    stop_tokens: tuple[int, ...]
    banned_tokens: tuple[int, ...]
    banned_sequences: tuple[list[int], ...]
    min_tokens: int

    @classmethod
    def of(cls, settings: Mapping[str, Any], tokenizer: Any) -> "Rules | None":
        """`settings` are the stored ones, with the end tokens that apply. None without a rule."""
        if not settings.keys() & RULE_KEYS:
            return None
        added = tokenizer.added_tokens_decoder.items()
        special = {token.content: at for at, token in added if token.special}
        stops, words = settings.get("stop_strings", ()), settings.get("bad_words_ids", ())
        ends = settings["eos_token_id"]
        ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        # Transformers takes no end token for a bad word, but it does suppress one.
        singles = {word[0] for word in words if len(word) == 1} - ends
        return cls(
            stop_strings=tuple(stop for stop in stops if stop not in special),
            stop_tokens=tuple(special[stop] for stop in stops if stop in special),
            banned_tokens=tuple(sorted(singles.union(settings.get("suppress_tokens", ())))),
            banned_sequences=tuple(word for word in words if len(word) > 1),
            min_tokens=settings.get("min_new_tokens", 0),
        )

    def applied(self, params: SamplingParams, tokenizer: Any, room: int) -> SamplingParams:
        """A copy, with the request's own stops and bans too. `room` is how many tokens fit."""
        params = copy(params)
        if not params.ignore_eos:
            self._add_stops(params)
        # A request that lists the tokens or gives a grammar has decided what its answer may be.
        if not params.allowed_token_ids and params.structured_outputs is None:
            self._add_bans(params, tokenizer)
            most = min(params.max_tokens or room, room)
            params.min_tokens = params.min_tokens or max(min(self.min_tokens, most), 0)
        return params

    def _add_stops(self, params: SamplingParams) -> None:
        params.stop_token_ids = [*(params.stop_token_ids or ()), *self.stop_tokens]
        if self.stop_strings:
            params.stop, params.detokenize = [*(params.stop or ()), *self.stop_strings], True
        if params.stop and not params.include_stop_str_in_output:
            params.output_text_buffer_length = max(map(len, params.stop)) - 1
        patches.ALL_STOP_TOKENS.set(params, {*params.all_stop_token_ids, *self.stop_tokens})

    def _add_bans(self, params: SamplingParams, tokenizer: Any) -> None:
        if not (self.banned_tokens or self.banned_sequences):
            return
        # vLLM would later replace all banned sequences with those of the request's `bad_words`.
        params.update_from_tokenizer(tokenizer)
        words = [*(params.bad_words_token_ids or ()), *self.banned_sequences]
        params.bad_words = []
        # Single tokens go there too while they fit, since speculation takes no `logit_bias`.
        if _fit(with_singles := [*words, *([token] for token in self.banned_tokens)]):
            words = with_singles
        else:
            bias = dict.fromkeys(self.banned_tokens, -math.inf)
            params.logit_bias = {**(params.logit_bias or {}), **bias}
        if not _fit(words) or len(params.logit_bias or ()) > MAX_BANNED_TOKENS:
            raise RequestError(
                "together with the tokens that the adapter bans, bad_words or logit_bias is more "
                "than the engine has room for; shorten it"
            )
        patches.BANNED_SEQUENCES.set(params, words)


def _fit(words: list[list[int]]) -> bool:
    return len(words) <= MAX_BANNED_SEQUENCES and sum(map(len, words)) <= MAX_BANNED_TOKENS
