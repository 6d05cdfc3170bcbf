"""Checks and compiles a grammar with the installed vLLM's own code. Only a sandbox may import this.

It has no tokenizer, which would take hundreds of megabytes, but only the bytes of each token.
"""

import ctypes
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from random import Random
from types import SimpleNamespace
from typing import Any

import llguidance
import llguidance.numpy
import msgspec
import numpy as np
import outlines_core  # type: ignore[import-untyped]
import psutil

from adapter_server.bridge.frontend.grammars import light_imports
from adapter_server.bridge.frontend.grammars.tokens import Tokens
from adapter_server.bridge.grammar_limits import MASK_SECONDS

light_imports.install()
# vLLM would start a thread for each pattern, whose stack counts against the job's memory.
os.environ["VLLM_REGEX_COMPILATION_TIMEOUT_S"] = "0"
sys.modules["llguidance.torch"] = llguidance.numpy
xgrammar = import_module("xgrammar")
_params, _errors = import_module("vllm.sampling_params"), import_module("vllm.exceptions")
_request, _xgrammar, _guidance, _outlines = (
    import_module(f"vllm.v1.structured_output.{name}")
    for name in ("request", "backend_xgrammar", "backend_guidance", "backend_outlines")
)

_STEPS = 32
_MAX_MESSAGE_LENGTH = 1000


class _OutOfMemory(BaseException):
    """vLLM takes any `Exception` of xgrammar's for a reason to try the next backend."""


@contextmanager
def _noticing_memory(raised: type[BaseException] = MemoryError) -> Iterator[None]:
    try:
        yield
    except (Exception, _OutOfMemory) as error:
        cause: BaseException | None = error
        while cause:
            if isinstance(cause, MemoryError | _OutOfMemory) or "std::bad_alloc" in str(cause):
                raise raised from None
            cause = cause.__cause__
        raise


_xgrammar.validate_xgrammar_grammar = _noticing_memory(_OutOfMemory)(  # type: ignore[attr-defined]
    _xgrammar.validate_xgrammar_grammar
)


class _ByBytes:
    """A tokenizer for llguidance, which encodes the text that a grammar forces."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens, self.special_token_ids = tokens.texts, tokens.special
        self.eos_token_id, self.bos_token_id = tokens.end, None
        self._ids = {text[0]: at for at, text in enumerate(tokens.texts) if len(text) == 1}

    def __call__(self, text: bytes) -> list[int]:
        return [self._ids[byte] for byte in text if byte in self._ids]


def vocabulary(packed: bytes, backend: str) -> Any:
    """The tokens, in the form that the backend's library wants."""
    tokens = msgspec.msgpack.decode(packed, type=Tokens)
    if backend == "xgrammar":
        return xgrammar.TokenizerInfo(tokens.texts, stop_token_ids=[tokens.end])
    if backend == "guidance":
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_ByBytes(tokens)))
    special, ids = {tokens.end, *tokens.special}, dict[bytes, list[int]]()
    for at, text in enumerate(tokens.texts):
        if text and at not in special:
            ids.setdefault(text, []).append(at)
    return SimpleNamespace(inner=outlines_core.Vocabulary(tokens.end, ids), _hash="")


def validate(
    fields: Mapping[str, Any], config: Any, traits: Any, for_guidance: Any
) -> dict[str, Any]:
    """The fields that vLLM's check has changed, which name the backend, or else its `error`."""
    params = _params.SamplingParams(structured_outputs=_params.StructuredOutputsParams(**fields))
    try:
        with _noticing_memory():
            params._validate_structured_outputs(traits, config, _tokenizer(traits, for_guidance))
    except _errors.VLLMValidationError as error:
        return {"error": str(error)[:_MAX_MESSAGE_LENGTH]}
    checked = vars(params.structured_outputs)
    return {name: value for name, value in checked.items() if value != fields.get(name)}


def _tokenizer(traits: Any, for_guidance: Any) -> Any:
    """Of the class that vLLM's choice of a backend looks for."""
    if traits.is_mistral:
        base = import_module("vllm.tokenizers.mistral").MistralTokenizer
    else:
        base = import_module("transformers").TokenizersBackend if traits.is_fast else object
    members = {"IS_MISTRAL_TOKENIZER": traits.is_mistral, "is_tekken": traits.is_tekken}
    return type("Tokenizer", (base,), {**members, "llg_tokenizer": for_guidance})()


class _Masks(np.ndarray):
    """With what vLLM calls on torch's tensors."""

    def data_ptr(self) -> int:
        return int(self.ctypes.data)

    def numel(self) -> int:
        return int(self.size)

    def element_size(self) -> int:
        return int(self.itemsize)


def measure(
    fields: Mapping[str, Any], config: Any, backend: str, tokens: Any, size: int
) -> tuple[int, float]:
    """The bytes that the compiled grammar keeps, and the CPU seconds that it takes for a token."""
    key = _request.get_structured_output_key(_params.StructuredOutputsParams(**fields))
    before = _allocated()
    with _noticing_memory():
        grammar = _backend(backend, config, tokens, size).compile_grammar(*key)
        seconds = _walk(grammar, size)
    if backend == "xgrammar":
        return grammar.ctx.memory_size_bytes + len(key[1]), seconds
    if backend == "guidance" and grammar.ll_matcher.is_error():
        # vLLM would only log this, and end the answer halfway.
        raise ValueError(grammar.ll_matcher.get_error())
    return max(_allocated() - before, 0) + len(key[1]), seconds


class _HeapCounts(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks"),
            *("uordblks", "fordblks", "keepcost"),
        )
    )


def _allocated() -> int:
    """The size of the process would miss all that fits into memory which it has freed before."""
    if not (count := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        return int(psutil.Process().memory_info().vms)
    count.restype = _HeapCounts
    heap = count()
    return int(heap.uordblks + heap.hblkhd)


def _backend(name: str, config: Any, tokens: Any, size: int) -> Any:
    """Its constructor would ask for a tokenizer."""
    if name == "xgrammar":
        backend = object.__new__(_xgrammar.XgrammarBackend)
        compiler = xgrammar.GrammarCompiler(tokens, max_threads=1)
        backend.compiler = backend.full_vocab_compiler = compiler
    elif name == "guidance":
        backend = object.__new__(_guidance.GuidanceBackend)
        backend.ll_tokenizer = tokens
    else:
        backend = object.__new__(_outlines.OutlinesBackend)
        backend.vocabulary, backend.cache = tokens, {}
    backend.vllm_config = SimpleNamespace(speculative_config=None)
    backend.vocab_size, backend.num_speculative_tokens = size, 0
    backend.disable_any_whitespace = config.disable_any_whitespace
    backend.disable_additional_properties = config.disable_additional_properties
    return backend


def _walk(grammar: Any, size: int) -> float:
    """The mean time for a token, on the first steps of a random answer."""
    masks, dice = np.zeros((1, (size + 31) // 32), np.int32).view(_Masks), Random(0)
    seconds = 0.0

    def timed(call: Callable[..., Any], *arguments: object) -> Any:
        nonlocal seconds
        started = time.thread_time()
        result = call(*arguments)
        seconds += time.thread_time() - started
        return result

    for _ in range(_STEPS):
        timed(grammar.fill_bitmask, masks, 0)
        if seconds > _STEPS * MASK_SECONDS or not len(words := np.flatnonzero(masks[0])):
            break
        word = int(words[dice.randrange(len(words))])
        bits = int(masks[0, word])
        token = 32 * word + dice.choice([bit for bit in range(32) if bits >> bit & 1])
        if not timed(grammar.accept_tokens, "", [token]) or grammar.is_terminated():
            break
    return seconds / _STEPS


def parse(
    method: str, arguments: tuple[Any, ...], options: Mapping[str, Any]
) -> tuple[str | None, str | None]:
    """What xgrammar's `Grammar.<method>` makes of it in EBNF, or else its error."""
    try:
        with _noticing_memory():
            return str(getattr(xgrammar.Grammar, method)(*arguments, **options)), None
    except (RuntimeError, ValueError) as error:
        return None, str(error)[:_MAX_MESSAGE_LENGTH]
