"""An uploaded tokenizer is refused unless it is cheap on every text, and published ones pass."""

import base64
import json

import pytest
import transformers
from tokenizers import Tokenizer

from adapter_commons.errors import AdapterError
from adapter_commons.tokenizer.costs import Profile, costly_parts
from adapter_commons.tokenizer.patterns import is_linear
from adapter_server.kinds import read_adapter
from tests.support import tokenizers as own
from tests.support.models import byte_tokenizer
from tests.support.tokenizers import BACKTRACKING, TENFOLD, replacing
from tests.support.zoo import Zoo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NO_BASE = Profile.of(None)
TEXT, END = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "e", "type_id": 0}}


def framing(*single, ids=(2,)):
    marks = {"e": {"id": "e", "ids": ids, "tokens": ["</s>"] * len(ids)}}
    return {"type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": marks}


def normalizers(*steps):
    return {"normalizer": {"type": "Sequence", "normalizers": steps}}


def added(content, **flags):
    off = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    return {"added_tokens": [{"id": 310, "content": content, **off, **flags}]}


def word_piece(**changes):
    fields = {"vocab": {"a": 0}, "unk_token": "a", "continuing_subword_prefix": "##"}
    return {"model": {"type": "WordPiece", "max_input_chars_per_word": 100, **fields, **changes}}


def profile_with(changes):
    usual = json.loads(byte_tokenizer().backend_tokenizer.to_str())
    return Profile.of(Tokenizer.from_str(json.dumps(usual | changes)))


SPLIT = {"type": "Split", "pattern": {"Regex": r"\s+$"}, "behavior": "Isolated", "invert": False}
LONG_MAP = base64.b64encode((4).to_bytes(4, "little") + bytes(4) + b"a" * 99 + b"\0").decode()
COSTLY = [
    (BACKTRACKING, "decoder whose pattern"),
    ({"pre_tokenizer": SPLIT}, "pre_tokenizer whose pattern"),
    (TENFOLD, "Replace may lengthen"),
    ({"decoder": replacing({"String": ""}, "a")}, "Replace may lengthen"),
    (normalizers(replacing({"String": "a"}, "\ufdfa")), "Replace may lengthen"),
    (normalizers({"type": "Prepend", "prepend": "a" * 99}), "Prepend may lengthen"),
    (normalizers({"type": "Precompiled", "precompiled_charsmap": LONG_MAP}), "Precompiled may"),
    (normalizers({"type": "NFKD"}, {"type": "NFC"}), "more than one"),
    (normalizers({"type": "ByteLevel"}), "cost is not known"),
    (normalizers(*[{"type": "Lowercase"}] * 2), "repeats the step"),
    (normalizers(*[normalizers(*[replacing({"String": "a"}, "b")] * 4)["normalizer"]] * 4), "16 s"),
    ({"post_processor": framing(TEXT, TEXT)}, "TemplateProcessing may lengthen"),
    ({"post_processor": framing(TEXT, END, ids=[2] * 99)}, "TemplateProcessing may lengthen"),
    (added("a" * 999), "token of 999"),
    (added(" \t", rstrip=True), "only spaces"),
    (
        added("xx", lstrip=True, normalized=True) | normalizers(replacing({"String": "x"}, " ")),
        "only spaces",
    ),
    (word_piece(max_input_chars_per_word=10**6), "limit for words"),
    (word_piece(continuing_subword_prefix="#" * 99), "subword mark"),
    (word_piece(vocab={f"{at:0200}": at for at in range(6000)}), "a vocabulary of"),
    ({"model": {"type": "BPE", "vocab": {}, "merges": [], "dropout": 0.9}}, "at random"),
]


@pytest.mark.parametrize(("changes", "words"), COSTLY, ids=[words for _, words in COSTLY])
def test_a_costly_part_is_named_unless_the_base_model_has_it(changes, words):
    profile = profile_with(changes)
    assert words in next(costly_parts(profile, profile_with({})))
    assert list(costly_parts(profile, profile)) == []


def test_a_response_template_has_no_pattern_that_may_backtrack():
    template = {"fields": {"content": {"open_pattern": "(a|a)+$"}}}
    profile = Profile.of(byte_tokenizer().backend_tokenizer, template)
    assert "response_template" in next(costly_parts(profile, NO_BASE))


@pytest.mark.parametrize(
    "pattern",
    [
        *("(a+)+b", "a+b", "a*", "a?", "", "a|", r"\s*[\r\n]+", "a{9999}", "a{2}{9}", "a?a?a?aaa"),
        *("[[a]+]+b", "[]a]+", "[^]a]+", r"\X+", r"a\g<0>", "a+?", "a|b" * 999),
    ],
    ids=lambda pattern: pattern[:12],
)
def test_a_pattern_that_may_backtrack_or_match_nothing_is_not_linear(pattern):
    assert not is_linear(pattern)


@pytest.mark.parametrize(
    "pattern",
    [
        *(" {2,}", r"\s{2,}|[\n\r\t]", r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", r" ?\p{L}+"),
        # DeepSeek-V3, Llama 3 and gpt-oss.
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?"
        "[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
        own.LLAMA_3_WORDS,
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+"
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ],
    ids=lambda pattern: pattern[:12],
)
def test_published_patterns_are_linear(pattern):
    assert is_linear(pattern)


@pytest.mark.parametrize(
    "family", ["Llama", "Qwen2", "Qwen3_5", "Gemma", "GPT2", "GPTNeoX", "T5", "Bert", "Cohere"]
)
def test_the_steps_of_published_tokenizers_pass_beside_any_base_model(family):
    backend = getattr(transformers, f"{family}Tokenizer")().backend_tokenizer
    assert list(costly_parts(Profile.of(backend), NO_BASE)) == []


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (BACKTRACKING, "may backtrack"),
        (TENFOLD, "may lengthen"),
        # Loading normalizes this token, to ten thousand million characters.
        (TENFOLD | added("a" * 10**4, normalized=True), "loading its tokenizer"),
    ],
    ids=["decoder", "normalizer", "loading"],
)
def test_a_costly_tokenizer_is_refused_when_it_is_read(
    tiny_llama, tiny_base, tmp_path, changes, words
):
    zoo = Zoo(tiny_llama, tmp_path)
    zoo.add_lora("plain", target_modules=["q_proj"])
    folder = own.with_steps(own.beside(zoo, "plain", "costly", own.with_end_token), changes)
    with pytest.raises(AdapterError, match=words):
        read_adapter(folder, tiny_base)
