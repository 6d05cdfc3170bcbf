"""Says what an adapter's tokenizer may contain, so that any text is cheap to encode and decode.

What the base model's tokenizer has is trusted. All else must be listed here, so a step that a later
`tokenizers` adds is refused.
"""

import base64
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from adapter_commons.errors import quote
from adapter_commons.tokenizer.patterns import is_linear

Step = dict[str, Any]
# Each of these can write up to 18 characters for one.
EXPANDING = ("NFKC", "NFKD", "Precompiled")
_FORMS = (*EXPANDING, "NFC", "NFD", "BertNormalizer")
_KNOWN = {
    "normalizer": (*_FORMS, "Lowercase", "Nmt", "Prepend", "Replace", "Strip", "StripAccents"),
    "pre_tokenizer": (
        *("BertPreTokenizer", "ByteLevel", "CharDelimiterSplit", "Digits", "Metaspace"),
        *("Punctuation", "Split", "UnicodeScripts", "Whitespace", "WhitespaceSplit"),
    ),
    "post_processor": ("BertProcessing", "ByteLevel", "RobertaProcessing", "TemplateProcessing"),
    "decoder": (
        *("BPEDecoder", "ByteFallback", "ByteLevel", "CTC", "Fuse", "Metaspace", "Replace"),
        *("Strip", "WordPiece"),
    ),
}
# These add no characters, so they may come more than once.
_REPEATABLE = ("Replace", "Split", "Strip", "Digits", "Punctuation")
_SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"
_MAX_STEPS = 12
_MAX_TOKEN_LENGTH = 256
# Beyond twice the base model's.
_MAX_VOCABULARY_LENGTH = 2**20
_MAX_AFFIX_LENGTH = 16
_MAX_WORD_LENGTH = 200
_MAX_FRAMING_TOKENS = 16
# Unicode's longest compatibility form has 33.
_MAX_MAPPED_BYTES = 40


@dataclass(frozen=True)
class Profile:
    """All that a tokenizer's cost depends on."""

    # By the names of `_KNOWN`.
    steps: Mapping[str, list[Step]]
    tokens: int = 0
    longest_token: int = 0
    vocabulary_length: int = 0
    longest_affix: int = 0
    # WordPiece tries every part of a word up to this length.
    longest_word: int = 0
    has_dropout: bool = False
    # The added tokens that strip the spaces beside them, and are spaces themselves.
    stripping_spaces: frozenset[str] = frozenset()
    # Those of the response template, which vLLM's parsers run on each answer.
    response_patterns: frozenset[str] = frozenset()

    @classmethod
    def of(cls, backend: Any, response_template: object = None) -> "Profile":
        """`backend` is a `tokenizers.Tokenizer`, or None."""
        if backend is None:
            return cls({part: [] for part in _KNOWN})
        model, lengths = backend.model, list(map(len, backend.get_vocab()))
        affixes = ("continuing_subword_prefix", "end_of_word_suffix")
        normalize = backend.normalizer.normalize_str if backend.normalizer else str
        return cls(
            steps={part: steps_of(getattr(backend, part)) for part in _KNOWN},
            tokens=len(lengths),
            longest_token=max(lengths, default=0),
            vocabulary_length=sum(lengths),
            longest_affix=max(len(getattr(model, name, None) or "") for name in affixes),
            longest_word=getattr(model, "max_input_chars_per_word", 0),
            has_dropout=bool(getattr(model, "dropout", None)),
            stripping_spaces=frozenset(
                token.content
                for token in backend.get_added_tokens_decoder().values()
                if (token.lstrip or token.rstrip)
                and not (normalize(token.content) if token.normalized else token.content).strip()
            ),
            response_patterns=frozenset(_values(response_template, "pattern")),
        )


def steps_of(part: Any) -> list[Step]:
    """Of a normalizer, pre-tokenizer, post-processor or decoder, with its sequences flattened."""

    def flattened(step: Step) -> Iterator[Step]:
        if step["type"] != "Sequence":
            yield step
            return
        for inner in next(value for value in step.values() if isinstance(value, list)):
            yield from flattened(inner)

    return [] if part is None else list(flattened(json.loads(part.__getstate__())))


def costly_parts(own: Profile, base: Profile) -> Iterator[str]:
    """Each continues the sentence "its tokenizer ..."."""
    trusted = set(_values(list(base.steps.values()), "Regex"))
    for part, steps in own.steps.items():
        if steps != base.steps[part]:
            yield from (f"has a {part} {fault}" for fault in _of_steps(part, steps, trusted))
    largest = 2 * base.vocabulary_length + _MAX_VOCABULARY_LENGTH
    for what, length, most in (
        ("a token", own.longest_token, max(base.longest_token, _MAX_TOKEN_LENGTH)),
        ("a subword mark", own.longest_affix, max(base.longest_affix, _MAX_AFFIX_LENGTH)),
        ("a limit for words", own.longest_word, max(base.longest_word, _MAX_WORD_LENGTH)),
        ("a vocabulary", own.vocabulary_length, largest),
    ):
        if length > most:
            yield f"has {what} of {length} characters, where {most} are allowed"
    if own.has_dropout and not base.has_dropout:
        yield "drops merges at random"
    for token in sorted(own.stripping_spaces - base.stripping_spaces):
        yield f"strips the spaces beside the token {quote(token)}, which is only spaces itself"
    for pattern in sorted(own.response_patterns - base.response_patterns):
        if not is_linear(pattern):
            yield f"has a response_template {_may_backtrack(pattern)}"


def _of_steps(part: str, steps: list[Step], trusted: set[str]) -> Iterator[str]:
    if len(steps) > _MAX_STEPS:
        yield f"of {len(steps)} steps, where {_MAX_STEPS} are allowed"
    counts = Counter(step["type"] for step in steps)
    for kind, count in counts.items():
        if kind not in _KNOWN[part]:
            yield f"with the step {quote(kind)}, whose cost is not known"
        elif count > 1 and kind not in _REPEATABLE:
            yield f"that repeats the step {kind}"
    if sum(counts[form] for form in _FORMS) > 1:
        yield "with more than one of the steps " + ", ".join(_FORMS)
    for pattern in _values(steps, "Regex"):
        if pattern not in trusted and not is_linear(pattern):
            yield _may_backtrack(pattern)
    for step in filter(_lengthens, steps):
        yield f"whose step {step['type']} may lengthen a text too much"


def _may_backtrack(pattern: str) -> str:
    return f"whose pattern {quote(pattern)} is not the base model's, and may backtrack"


def _lengthens(step: Step) -> bool:
    match step["type"]:
        case "Replace":
            shortest, content = len(step["pattern"].get("String", ".")), step["content"]
            is_narrow = content.replace(_SPACE_MARK, "").isascii()
            is_wider = len(content.encode()) > len(step["pattern"].get("String", ".").encode())
            return not shortest or len(content) > shortest or (is_wider and not is_narrow)
        case "Prepend":
            return len(step["prepend"]) > 1
        case "Precompiled":
            # The size of a trie, the trie, and the texts that it points into.
            data = base64.b64decode(step["precompiled_charsmap"])
            texts = data[4 + int.from_bytes(data[:4], "little") // 4 * 4 :].split(b"\0")
            return max(map(len, texts)) > _MAX_MAPPED_BYTES
        case "TemplateProcessing":
            marks = [
                piece["SpecialToken"]["id"] for piece in step["single"] if "SpecialToken" in piece
            ]
            added = [step["special_tokens"].get(mark, {}).get("ids", ()) for mark in marks]
            return len(step["single"]) - len(marks) != 1 or (
                max(len(marks), sum(map(len, added))) > _MAX_FRAMING_TOKENS
            )
    return False


def _values(data: object, key_end: str) -> Iterator[str]:
    """The texts in `data` whose key ends so, however deep they lie."""
    pairs = data.items() if isinstance(data, dict) else ()
    for key, value in enumerate(data) if isinstance(data, list) else pairs:
        if isinstance(value, str) and str(key).endswith(key_end):
            yield value
        else:
            yield from _values(value, key_end)
