"""Refuses the sampling parameters that vLLM accepts, and then dies on or answers wrongly."""

import asyncio
import json
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from typing import Any

import msgspec
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from adapter_commons.errors import RequestError, quote
from adapter_server.bridge.contract import frontend as patches
from adapter_server.bridge.frontend.generation.vocabulary import Vocabulary
from adapter_server.bridge.messages import TOKENIZER_KEY

MAX_GRAMMAR_BYTES = 2**19
# The sampler multiplies and divides by it in float32.
_PENALTIES = (1e-9, 1e9)
_GRAMMAR = "the grammar (structured_outputs, response_format or a tool's schema)"
# Of their own, so that slow grammars hold up nothing but each other.
_grammar_threads = ThreadPoolExecutor(4, "grammar-check")


class ParamsCheck:
    def __init__(self, engine: Any) -> None:
        self._base = engine.input_processor
        self._grammar_config = patches.GRAMMAR_CHECK.set(self._base, None)
        self._encoder, self._decoder = MsgpackEncoder(), MsgpackDecoder(SamplingParams)

    def check(self, params: SamplingParams, options: Mapping[str, Any], processor: Any) -> None:
        """`options` are the other arguments of `generate`. `processor` is the request's own."""
        # In this order, since vLLM's check also converts some fields.
        _verify(params, processor, None)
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

    async def with_checked_grammar(self, params: SamplingParams, own: Vocabulary) -> SamplingParams:
        """The check also picks the grammar's backend, and may rewrite the grammar for it."""
        if params.structured_outputs is None:
            return params
        params = copy(params)
        params.structured_outputs = copy(params.structured_outputs)
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(_grammar_threads, self._check_grammar, params, own)
        if own.folder:
            params.extra_args = {**(params.extra_args or {}), TOKENIZER_KEY: str(own.folder)}
        return params

    def _check_grammar(self, params: SamplingParams, own: Vocabulary) -> None:
        if len(json.dumps(vars(params.structured_outputs), default=str)) > MAX_GRAMMAR_BYTES:
            raise RequestError(f"{_GRAMMAR} is over {MAX_GRAMMAR_BYTES} bytes; shorten it")
        try:
            _verify(params, own.input_processor, self._grammar_config)
        except VLLMValidationError:
            raise
        except Exception as error:  # The grammar libraries' errors share no base class.
            raise RequestError(f"{_GRAMMAR} is not valid ({quote(error)}); correct it") from error

    def _check_words(self, params: SamplingParams, processor: Any) -> None:
        """Of the fields whose text becomes token ids inside vLLM."""
        own, size = processor.tokenizer, processor.model_config.get_vocab_size()
        if params.bad_words and own is not None and own.max_token_id >= size:
            (trial := copy(params)).update_from_tokenizer(own)
            if max(map(max, trial.bad_words_token_ids)) >= size:
                raise RequestError("bad_words has a token that the model lacks; leave it out")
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
            field = {"extra_args": "vllm_xargs or a transfer parameter"}.get(name, name)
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


def _verify(params: SamplingParams, processor: Any, grammar_config: Any) -> None:
    configs = (processor.model_config, processor.speculative_config, grammar_config)
    params.verify(*configs, processor.tokenizer)


def bad_grammar() -> RequestError:
    return RequestError(
        f"{_GRAMMAR} cannot be compiled, for example because a rule leads only to itself; "
        "correct it"
    )


def dead_end() -> RequestError:
    return RequestError(
        f"no token is left that {_GRAMMAR}, allowed_token_ids, bad_words and min_tokens all allow; "
        "loosen one of them"
    )
