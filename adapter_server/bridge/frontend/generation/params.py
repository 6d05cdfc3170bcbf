"""Refuses the sampling parameters that vLLM accepts, and then dies on or answers wrongly."""

import math
from collections.abc import Mapping
from copy import copy
from typing import Any

import msgspec
from vllm.sampling_params import SamplingParams
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from adapter_commons.errors import RequestError, quote
from adapter_commons.tokenizer.generation import MAX_BANNED_SEQUENCES, MAX_BANNED_TOKENS
from adapter_server.bridge.contract import frontend as patches
from adapter_server.bridge.frontend.grammars.early_parsing import keep_parsers_off_the_loop

# The most entries of each list. Each is gone through in every step, or for every prompt. And the
# sampler of vLLM's V2 runner has no room for more ids: the engine dies on a request that has them.
_MOST_ENTRIES = {
    "bad_words": MAX_BANNED_SEQUENCES,
    "stop": 128,
    "stop_token_ids": 1024,
    "logit_bias": 1024,
    "allowed_token_ids": 1024,
}
_MOST_SUPPRESSED_ENDS = 128
# The event loop searches for each stop string in every step, and tokenizes all bad words.
_STOP_CHARACTERS, _BAD_WORDS_CHARACTERS = 1024, 4096
# The sampler multiplies and divides by it in float32.
_PENALTIES = (1e-9, 1e9)


class ParamsCheck:
    def __init__(self, engine: Any) -> None:
        self._base = engine.input_processor
        patches.GRAMMAR_CHECK.set(self._base, None)
        keep_parsers_off_the_loop()
        self._encoder, self._decoder = MsgpackEncoder(), MsgpackDecoder(SamplingParams)

    def check(self, params: SamplingParams, options: Mapping[str, Any], processor: Any) -> None:
        """`options` are the other arguments of `generate`. `processor` is the request's own."""
        _check_lengths(params)
        # In this order, since vLLM's check also converts some fields.
        params.verify(
            processor.model_config, processor.speculative_config, None, processor.tokenizer
        )
        self._check_sendable(params, options)
        self._check_words(params, processor)
        if not _PENALTIES[0] <= params.repetition_penalty <= _PENALTIES[1]:
            raise RequestError("repetition_penalty is out of range; give 1e-9 to 1e9")
        if any(map(math.isnan, (params.logit_bias or {}).values())):
            raise RequestError("logit_bias holds a NaN; give numbers from -100 to 100")
        # Each of `n` samples takes the next seed.
        if params.seed is not None and not -(2**63) <= params.seed <= 2**63 - params.n:
            raise RequestError("seed plus n does not fit into 64 bits; give a smaller seed")
        for key in ("kv_transfer_params", "ec_transfer_params"):
            if not isinstance((params.extra_args or {}).get(key), dict | None):
                raise RequestError(f"{key} in vllm_xargs is no object; correct or remove it")

    def _check_words(self, params: SamplingParams, processor: Any) -> None:
        """Of the fields whose text becomes token ids inside vLLM."""
        own, size = processor.tokenizer, processor.model_config.get_vocab_size()
        if params.bad_words and own is not None:
            (trial := copy(params)).update_from_tokenizer(own)
            if max(map(max, trial.bad_words_token_ids)) >= size:
                raise RequestError("bad_words has a token that the model lacks; leave it out")
            if sum(map(len, trial.bad_words_token_ids)) > MAX_BANNED_TOKENS:
                raise RequestError(
                    f"bad_words makes over {MAX_BANNED_TOKENS} tokens in all; shorten it"
                )
        thinking = processor.vllm_config.reasoning_config
        if params.thinking_token_budget is not None and thinking and thinking.enabled:
            marks = [*thinking.reasoning_start_token_ids, *thinking.reasoning_end_token_ids]
            if own.decode(marks) != self._base.tokenizer.decode(marks):
                raise RequestError(
                    "thinking_token_budget counts by the base model's tokens, and this adapter "
                    "has others; leave it out"
                )

    def _check_sendable(self, params: SamplingParams, options: Mapping[str, Any]) -> None:
        """The engine stops taking requests for good after one that it cannot decode."""
        try:
            self._decoder.decode(self._encoder.encode(params))
            self._encoder.encode(list(options.values()))
        except msgspec.ValidationError as error:
            raise RequestError(f"a field is not valid ({quote(str(error))}); correct it") from error
        except (OverflowError, ValueError, TypeError, RecursionError) as error:
            fields = {**msgspec.structs.asdict(params), **options}
            name = next((key for key, value in fields.items() if not self._encodes(value)), "")
            extras = "vllm_xargs, score_from or a transfer parameter"
            field = extras if name == "extra_args" else name
            raise RequestError(
                f"{field} holds a value that the engine cannot take, such as an integer of over "
                "64 bits; correct it"
            ) from error

    def _encodes(self, value: object) -> bool:
        try:
            self._encoder.encode([value])
        except (OverflowError, ValueError, TypeError, RecursionError):
            return False
        return True


def _check_lengths(params: SamplingParams) -> None:
    for name, most in _MOST_ENTRIES.items():
        if (count := len(getattr(params, name) or ())) > most:
            raise RequestError(f"{name} has {count} entries, over the limit of {most}; shorten it")
    if max(map(len, params.stop or ()), default=0) > _STOP_CHARACTERS:
        raise RequestError(f"stop has a string of over {_STOP_CHARACTERS} characters; shorten it")
    if sum(map(len, params.bad_words or ())) > _BAD_WORDS_CHARACTERS:
        raise RequestError(
            f"bad_words has over {_BAD_WORDS_CHARACTERS} characters in all; shorten it"
        )


def check_ends(params: SamplingParams, processor: Any) -> None:
    """Until `min_tokens`, the sampler suppresses every token that would end the answer."""
    if params.min_tokens:
        listed = processor.generation_config_fields.get("eos_token_id")
        ends = {*params.all_stop_token_ids, *(listed if isinstance(listed, list) else [listed])}
        ends.add(getattr(processor.tokenizer, "eos_token_id", None))
        if len(ends - {None}) > _MOST_SUPPRESSED_ENDS:
            raise RequestError(
                f"with min_tokens, stop_token_ids and the model's end tokens may be "
                f"{_MOST_SUPPRESSED_ENDS} in all; shorten stop_token_ids"
            )
