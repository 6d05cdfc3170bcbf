"""Gives the verdict on a grammar: which backend takes it and what it costs, or why it is refused.

A trial checks the grammar, compiles it for the request's vocabulary, and walks a few tokens through
it. The API process never does any of that itself, and the engine only for a grammar that passed.
"""

import json
import threading
import uuid
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, fields
from hashlib import sha256
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
from cachetools import LRUCache
from transformers import TokenizersBackend
from vllm.sampling_params import SamplingParams
from vllm.utils.mistral import is_mistral_tokenizer
from vllm.v1.structured_output.backend_types import StructuredOutputOptions
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

from adapter_commons.errors import RequestError
from adapter_commons.sandbox.pool import JobError, LimitError, Sandbox, TimeLimitError
from adapter_commons.sandbox.process import Prepared
from adapter_commons.sandbox.queues import QUICK, Budget, in_turn
from adapter_server.bridge import messages
from adapter_server.bridge.frontend.generation.vocabulary import Vocabulary
from adapter_server.bridge.frontend.grammars.tokens import Tokens
from adapter_server.bridge.grammar_limits import GRAMMAR_BYTES, MASK_SECONDS, GrammarCost
from adapter_server.http.context import current_tenant

GRAMMAR = "the grammar (structured_outputs, response_format or a tool's schema)"
MAX_GRAMMAR_BYTES = 2**19
FULL = Budget(seconds=30, memory=128 * 2**20, low_priority=True)
# With a large vocabulary, xgrammar takes many seconds for a bound on a string's length, and
# llguidance a few milliseconds. So vLLM's first choice gets this long if llguidance can step in.
_FIRST_CHOICE_SECONDS = 2
JOBS = "adapter_server.bridge.frontend.grammars.jobs"
# Each job gets a new process, so that no verdict depends on what a library has cached.
SANDBOX = Sandbox(keep=0)
_BACKENDS = ("xgrammar", "guidance", "outlines")
# From vLLM 0.36, only a structural tag is compiled with the texts of special tokens.
_ANY_TAG = '{"type": "structural_tag", "format": {"type": "const_string", "value": "a"}}'
_SIMPLIFY = "simplify it, for example with smaller bounds on lengths and counts"


@dataclass(frozen=True)
class _Passed:
    # To the request's `StructuredOutputsParams`. They name the backend, and may rewrite a choice.
    changes: Mapping[str, Any]
    cost: GrammarCost


class _Tokenizer:
    """What trials keep of one. It does not refer to the tokenizer, which may be evicted."""

    def __init__(self, *, is_base: bool) -> None:
        self.name, self._is_base = uuid.uuid4().hex, is_base
        self._lock, self._packed = threading.Lock(), b""

    def for_backend(self, backend: str, processor: Any) -> Prepared:
        with self._lock:
            self._packed = self._packed or msgspec.msgpack.encode(_tokens(processor))
        # Few grammars go to outlines, so its form is not worth keeping.
        shared_as = f"{self.name} {backend}" if self._is_base and backend != "outlines" else None
        return Prepared(f"{JOBS}:vocabulary", (self._packed, backend), shared_as)


_tokenizers: WeakKeyDictionary[Any, _Tokenizer] = WeakKeyDictionary()
# A refusal is its message. Tenants share none, or the wait would tell what others have sent.
_verdicts: LRUCache[tuple[str, str, str], _Passed | str] = LRUCache(
    8 * 2**20, getsizeof=lambda verdict: 1024 + len(str(verdict))
)
_verdicts_lock = threading.Lock()


async def with_checked_grammar(params: SamplingParams, own: Vocabulary) -> SamplingParams:
    """A copy that the engine can take."""
    if params.structured_outputs is None:
        return params
    passed = await check_grammar(params.structured_outputs, own)
    params = messages.with_extra_args(params, {messages.GRAMMAR_KEY: list(passed.cost)})
    params.structured_outputs = copy(params.structured_outputs)
    vars(params.structured_outputs).update(passed.changes)
    if own.folder:
        params.extra_args[messages.TOKENIZER_KEY] = str(own.folder)
    return params


async def check_grammar(grammar: Any, own: Vocabulary) -> _Passed:
    """Of a request's `StructuredOutputsParams`."""
    processor, tenant = own.input_processor, current_tenant()
    if processor.tokenizer is None:
        raise RequestError(f"{GRAMMAR} needs a tokenizer; restart without --skip-tokenizer-init")
    given = {each.name: getattr(grammar, each.name) for each in fields(grammar) if each.init}
    text = json.dumps(given, default=str)
    check_length(text)
    known = _tokenizers.setdefault(processor.tokenizer, _Tokenizer(is_base=not own.folder))
    key = tenant, known.name, sha256(text.encode()).hexdigest()

    def remembered() -> _Passed | str | None:
        with _verdicts_lock:
            return _verdicts.get(key)

    def job(budget: Budget) -> _Passed | str:
        # An equal request may have been ahead in the queue.
        if verdict := remembered():
            return verdict
        try:
            verdict = _Trial(given, processor, known, key).judge(budget)
        except JobError as error:
            if isinstance(error, LimitError) and budget != FULL:
                raise
            verdict = refusal(error)
        with _verdicts_lock:
            _verdicts[key] = verdict
        return verdict

    verdict = remembered() or await in_turn(tenant, job, FULL)
    if isinstance(verdict, str):
        raise RequestError(verdict)
    return verdict


def check_length(text: str) -> None:
    if len(text) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{GRAMMAR} is over {MAX_GRAMMAR_BYTES} bytes; shorten it")


def refusal(error: JobError) -> str:
    return f"{GRAMMAR} {error}; {_SIMPLIFY if isinstance(error, LimitError) else 'correct it'}"


@dataclass(frozen=True)
class _Trial:
    given: Mapping[str, Any]
    processor: Any
    known: _Tokenizer
    key: tuple[str, str, str]

    @property
    def _config(self) -> Any:
        return self.processor.vllm_config.structured_outputs_config

    def judge(self, budget: Budget) -> _Passed:
        """Blocks, and raises `JobError` unless the grammar passes."""
        if budget != FULL or self._config.backend != "auto":
            return self._on(self._config.backend, budget)
        try:
            return self._on("auto", FULL | {"seconds": _FIRST_CHOICE_SECONDS})
        except LimitError as error:
            with suppress(JobError):
                return self._on("guidance", FULL | {"seconds": _FIRST_CHOICE_SECONDS})
            if not isinstance(error, TimeLimitError):
                raise
        return self._on("auto", FULL)

    def _on(self, wanted: str, budget: Budget) -> _Passed:
        config = SimpleNamespace(**vars(self._config) | {"backend": wanted})
        changes = self._validate(config, budget)
        if (backend := changes["_backend"]) not in _BACKENDS:
            raise JobError(
                f"cannot be compiled within limits by {backend}, which --structured-outputs-config "
                "names as the backend"
            )
        checked = {name: changes.get(name, value) for name, value in self.given.items()}
        tokens = self.known.for_backend(backend, self.processor)
        count = _size(self.processor.tokenizer)
        size, seconds = SANDBOX.run(
            f"{JOBS}:measure", checked, config, backend, tokens, count, **budget
        )
        if size > GRAMMAR_BYTES:
            raise LimitError(f"takes more than {GRAMMAR_BYTES // 2**20} MiB when compiled")
        if seconds > MASK_SECONDS:
            raise LimitError(f"takes more than {MASK_SECONDS * 1000:g} ms for each token")
        tenant, *content = self.key
        cost = GrammarCost(tenant, " ".join(content), size, seconds, budget != QUICK)
        return _Passed(changes, cost)

    def _validate(self, config: Any, budget: Budget) -> dict[str, Any]:
        tokenizer = self.processor.tokenizer
        is_mistral = is_mistral_tokenizer(tokenizer)
        traits = SimpleNamespace(
            is_diffusion=self.processor.model_config.is_diffusion,
            is_fast=isinstance(tokenizer, TokenizersBackend),
            is_mistral=is_mistral,
            is_tekken=is_mistral and tokenizer.is_tekken,
        )
        tokens = self.known.for_backend("guidance", self.processor) if traits.is_tekken else None
        changes: dict[str, Any] = SANDBOX.run(
            f"{JOBS}:validate", self.given, config, traits, tokens, **budget
        )
        if "error" in changes:
            raise JobError(f"is not valid ({changes['error']})")
        return changes


def _size(tokenizer: Any) -> int:
    return max(int(tokenizer.max_token_id) + 1, len(tokenizer))


def _tokens(processor: Any) -> Tokens:
    tokenizer, size = processor.tokenizer, _size(processor.tokenizer)
    try:
        backend = XgrammarBackend(processor.vllm_config, tokenizer=tokenizer, vocab_size=size)
        compiled = backend.compile_grammar(StructuredOutputOptions.STRUCTURAL_TAG, _ANY_TAG)
        texts = list(map(bytes, compiled.ctx.tokenizer_info.decoded_vocab))
    except ValueError:  # xgrammar cannot read this class of tokenizer, but outlines may.
        texts = [tokenizer.decode([at]).encode() for at in range(size)]
    added = getattr(tokenizer, "added_tokens_decoder", {})
    special = {*tokenizer.all_special_ids, *(at for at, token in added.items() if token.special)}
    return Tokens([*texts, *[b""] * size][:size], sorted(special), tokenizer.eos_token_id or 0)
