"""Puts the bounds into the tokenizer itself, so that they hold on every route."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tokenizers import Tokenizer
from transformers import BatchEncoding, PreTrainedTokenizerFast
from vllm.renderers import base, hf
from vllm.tokenizers.hf import ThreadSafeHFTokenizerMixin

from adapter_commons.errors import is_panic, quote
from adapter_commons.tokenizer.pieces import NoSeamError, Pieces, Tokens
from adapter_server.bridge.contract import text as patches
from adapter_server.bridge.frontend.text.bounds import TextBounds, TextError, render_time_limit
from adapter_server.bridge.frontend.text.threads import SHORT, is_larger
from adapter_server.http.context import current_context

_OPTIONS = {"add_special_tokens", "truncation", "max_length"}
_CALL_OPTIONS = {*_OPTIONS, "return_offsets_mapping", "return_special_tokens_mask"}
# These change nothing in a tokenizer, so they need none of vLLM's copies of it.
_READING = ("decode", "batch_decode", "convert_ids_to_tokens", "convert_tokens_to_string")
_NO_TOKEN = 2**31


def copying_on_demand() -> AbstractContextManager[None]:
    """For the making of a renderer, whose tokenizer `bound_tokenizer` then gets."""
    patch, module = (
        (patches.HF_COPIES, hf) if patches.HF_COPIES.applies else (patches.BASE_COPIES, base)
    )
    return patch.during(module, lambda make, tokenizer, _: make(tokenizer, 0))


def bound_tokenizer(tokenizer: Any, bounds: TextBounds) -> None:
    """Changes the class of `tokenizer`, as vLLM does. A copy of it has no bounds."""
    usual = type(tokenizer)
    unpooled: Any = next(c for c in usual.__mro__ if not issubclass(c, ThreadSafeHFTokenizerMixin))
    encoder = _Encoder(tokenizer, bounds) if _is_plain(tokenizer, unpooled) else None

    def checked(method: Callable[..., Any], self: Any, *args: Any, **options: Any) -> Any:
        _check_length(bounds.most_at_once(self, is_in_pieces=False), (args, options))
        bounds.spend(0)
        made = _refusing_panics(method, self, *args, **options)
        if isinstance(ids := getattr(made, "input_ids", made), list):
            bounds.spend(len(ids))
            bounds.check_tokens(len(ids))
        return made

    def encode(self: Any, *args: Any, **options: Any) -> Any:
        if encoder and encoder.takes(args, options, _OPTIONS):
            return _refusing_panics(encoder.encode, self, *args, **options)["input_ids"]
        return checked(usual.encode, self, *args, **options)

    def call(self: Any, *args: Any, **options: Any) -> Any:
        # The renderer always says whether to truncate. Other callers may want more fields.
        if encoder and "truncation" in options and encoder.takes(args, options, _CALL_OPTIONS):
            return BatchEncoding(_refusing_panics(encoder.encode, self, *args, **options))
        return checked(usual.__call__, self, *args, **options)

    def apply_chat_template(self: Any, *args: Any, **options: Any) -> Any:
        tokenizes = options.get("tokenize", True)
        if not encoder or (tokenizes and options.get("return_dict") is not False):
            return checked(usual.apply_chat_template, self, *args, **options)
        with render_time_limit() if is_larger((args, options), SHORT) else nullcontext():
            text = unpooled.apply_chat_template(self, *args, **options | {"tokenize": False})
        cut = {name: options[name] for name in ("truncation", "max_length") if name in options}
        return self.encode(text, add_special_tokens=False, **cut) if tokenizes else text

    def reading(name: str) -> Callable[..., Any]:
        method = getattr(unpooled if encoder else usual, name)

        def read(self: Any, *args: Any, **options: Any) -> Any:
            if args and isinstance(args[0], list):
                bounds.check_tokens(len(args[0]))
            return _refusing_panics(method, self, *args, **options)

        return read

    def reduce(self: Any, _: int) -> Any:
        plain = object.__new__(usual)
        vars(plain).update(vars(self))
        return _itself, (plain,)

    methods = {name: reading(name) for name in _READING if hasattr(usual, name)}
    methods |= {"encode": encode, "__call__": call, "apply_chat_template": apply_chat_template}
    tokenizer.__class__ = type(usual.__name__, (usual,), methods | {"__reduce_ex__": reduce})


class _Encoder:
    """Encodes one text as Transformers does, but in pieces, and without changing the backend."""

    def __init__(self, tokenizer: Any, bounds: TextBounds) -> None:
        backend = self._backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = tokenizer.split_special_tokens
        self._pieces, self._bounds = Pieces(backend), bounds
        one_token = backend.encode("", add_special_tokens=False)
        one_token.pad(1, pad_id=_NO_TOKEN)
        at = (framed := backend.post_process(one_token).ids).index(_NO_TOKEN)
        self._frame: tuple[list[int], list[int]] = framed[:at], framed[at + 1 :]

    def takes(self, args: tuple[Any, ...], options: dict[str, Any], known: set[str]) -> bool:
        length = options.get("max_length")
        return (
            len(args) == 1
            and isinstance(args[0], str)
            and options.keys() <= known
            and (isinstance(length, int) if options.get("truncation") else length is None)
            and not (self._backend.truncation or self._backend.padding)
        )

    def encode(
        self,
        tokenizer: Any,
        text: str,
        add_special_tokens: bool = True,
        max_length: int | None = None,
        return_offsets_mapping: bool = False,
        return_special_tokens_mask: bool = False,
        **_: Any,
    ) -> dict[str, list[Any]]:
        _check_length(self._bounds.most_at_once(tokenizer, is_in_pieces=True), text)
        front, back = self._frame if add_special_tokens else ([], [])
        kept = None if max_length is None else max(max_length - len(front) - len(back), 0)
        is_left = tokenizer.truncation_side == "left"
        self._bounds.spend(0)
        try:
            pieces = self._pieces.of(text, with_spans=return_offsets_mapping)
            made = self._joined(pieces, kept, is_left)
        except NoSeamError as error:
            if current_context.get(None) and not self._pieces.is_affordable(text):
                raise TextError(str(error)) from error
            made = self._joined([self._pieces.whole(text)], kept, is_left)
        ids = [*front, *made.ids, *back]
        fields: dict[str, list[Any]] = {"input_ids": ids, "attention_mask": [1] * len(ids)}
        if return_offsets_mapping:
            fields["offset_mapping"] = [(0, 0)] * len(front) + made.spans + [(0, 0)] * len(back)
        if return_special_tokens_mask:
            fields["special_tokens_mask"] = [1] * len(front) + [0] * len(made.ids) + [1] * len(back)
        return fields

    def _joined(self, pieces: Iterable[Tokens], kept: int | None, is_left: bool) -> Tokens:
        made = Tokens([], [])
        for piece in pieces:
            self._bounds.spend(len(piece.ids))
            made.ids.extend(piece.ids)
            made.spans.extend(piece.spans)
            is_full = kept is not None and len(made.ids) >= kept
            if kept is not None:
                _truncate(made, kept, is_left)
            self._bounds.check_tokens(len(made.ids))
            if is_full and not is_left:
                break
        return made


def _truncate(tokens: Tokens, kept: int, is_left: bool) -> None:
    surplus = slice(max(len(tokens.ids) - kept, 0)) if is_left else slice(kept, None)
    del tokens.ids[surplus], tokens.spans[surplus]


def _is_plain(tokenizer: Any, unpooled: type) -> bool:
    """Whether its class leaves encoding to the `tokenizers` library."""
    return isinstance(getattr(tokenizer, "backend_tokenizer", None), Tokenizer) and all(
        getattr(unpooled, name, None) is getattr(PreTrainedTokenizerFast, name)
        for name in ("__call__", "encode", "_encode_plus")
    )


def _check_length(most: int | None, texts: object) -> None:
    if most is not None and is_larger(texts, most):
        raise TextError(f"a text of more than {most} characters is not tokenized here; shorten it")


def _refusing_panics(method: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """The `tokenizers` library reports a failure as a bare `Exception`, or as a panic."""
    try:
        return method(*args, **options)
    except BaseException as error:
        if type(error) is not Exception and not is_panic(error):
            raise
        raise tokenizer_failed(error) from error


def tokenizer_failed(error: BaseException) -> TextError:
    return TextError(
        f"the tokenizer fails on this request ({quote(str(error))}); change the text, or correct "
        "the adapter's tokenizer"
    )


def _itself(value: Any) -> Any:
    return value
