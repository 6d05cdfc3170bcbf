"""Long texts give the tokens that they always gave, in turns and within bounds."""

import asyncio
import pickle
import random
import threading
from contextlib import contextmanager
from copy import deepcopy
from functools import cache

import pytest
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters
from vllm.exceptions import VLLMValidationError
from vllm.tokenizers.hf import get_cached_tokenizer, maybe_make_thread_pool

from adapter_server.bridge.frontend.text.bounds import TextBounds, truncating
from adapter_server.bridge.frontend.text.threads import TextThreads
from adapter_server.bridge.frontend.text.tokenizer import bound_tokenizer
from tests.support.contexts import as_request
from tests.support.models import CONTEXT, byte_tokenizer
from tests.support.server import ROOT
from tests.support.tokenizers import LLAMA_3_WORDS

PROSE = (ROOT / "LICENSE").read_text()
LENGTH = 2**17 + 999
_DRAWN = [*PROSE.split()[:200], *"0123 \n\t", "  ", "<s>", "東京", "🙂", "e\u0301", "\ufdfa"]
TEXTS = {
    "prose": (PROSE * 20)[:LENGTH],
    "mixed": "".join(random.Random(0).choices(_DRAWN, k=LENGTH // 4)),
    "word": "b" + "a" * LENGTH,
    "spaces": " " * LENGTH + "a",
    "digits": "x" + "1234567" * (LENGTH // 7),
}


@cache
def trained(family):
    """With the steps of that family's tokenizers, and tokens for runs of equal characters."""
    backend = Tokenizer(models.Unigram() if family == "t5" else models.BPE())
    options = {"vocab_size": 600, "special_tokens": ["<s>", "</s>"], "show_progress": False}
    trainer = trainers.BpeTrainer(initial_alphabet=splitters.ByteLevel.alphabet(), **options)
    if family == "llama3":
        words = splitters.Split(Regex(LLAMA_3_WORDS), "isolated")
        backend.pre_tokenizer = splitters.Sequence(
            [words, splitters.ByteLevel(False, False, False)]
        )
    elif family == "llama2":
        backend.pre_tokenizer = splitters.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer, backend.pre_tokenizer = normalizers.NFKC(), splitters.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="</s>", **options)
    runs = ["a" * 16, " " * 16, "1234567" * 3, "".join(_DRAWN[200:])] * 50
    backend.train_from_iterator([*PROSE.splitlines(), *runs], trainer)
    marks = [("<s>", 0), ("</s>", 1)]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=marks)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def bounded(tokenizer, context=CONTEXT, max_request_bytes=2**25):
    tokenizer = maybe_make_thread_pool(get_cached_tokenizer(deepcopy(tokenizer)), 0)
    bound_tokenizer(tokenizer, TextBounds(context, max_request_bytes))
    return tokenizer


@contextmanager
def refused(words):
    with as_request(), pytest.raises(VLLMValidationError, match=words):
        yield


@pytest.mark.parametrize(
    ("family", "text"),
    [
        *((f, text) for f in ("llama3", "llama2") for text in TEXTS),
        ("t5", "prose"),
        ("t5", "mixed"),
    ],
)
def test_a_long_text_that_fits_has_the_tokens_and_offsets_of_transformers(family, text):
    options = {"truncation": False, "return_offsets_mapping": True}
    expected = trained(family)(TEXTS[text], **options)
    with as_request():
        found = bounded(trained(family), context=2**18)(TEXTS[text], **options)
    for field in ("input_ids", "offset_mapping"):
        assert found[field] == expected[field]


def test_a_text_without_a_seam_is_tokenized_whole_while_that_is_cheap():
    plain, unknown = trained("t5"), "\N{SNOWMAN}"
    with as_request():
        assert bounded(plain).encode(unknown * 9999) == plain.encode(unknown * 9999)
    with refused("keeps it from being divided"):
        bounded(plain).encode(unknown * 99_999)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("text", ["", "A few words, and no more.", TEXTS["digits"]], ids=len)
def test_truncation_is_that_of_transformers(side, text):
    plain = deepcopy(trained("llama3"))
    plain.truncation_side = side
    for kept, special in ((5, False), (5, True), (40_000, True)):
        options = {"truncation": True, "max_length": kept, "add_special_tokens": special}
        options |= {"return_offsets_mapping": True, "return_special_tokens_mask": True}
        if kept > 5 or len(text) < 99:
            with as_request():
                found = bounded(plain)(text, **options)
            assert dict(found) == {name: plain(text, **options)[name] for name in found}


def test_a_text_far_beyond_the_context_is_refused_by_every_method():
    tokenizer, text = bounded(byte_tokenizer()), "a" * 3_000_000
    chat = [{"role": "user", "content": text}]
    for call in (
        lambda: tokenizer.encode(text),
        lambda: tokenizer(text, truncation=False),
        lambda: tokenizer([text, text], padding=True),
        lambda: tokenizer.apply_chat_template(chat, tokenize=True, return_dict=False),
        lambda: tokenizer.decode([5] * 10**6),
        lambda: tokenizer.convert_ids_to_tokens([5] * 10**6),
    ):
        with refused("shorten it"):
            call()


def test_a_caller_from_python_has_no_bounds():
    assert len(bounded(byte_tokenizer()).encode("a" * 70_000)) == 70_000


def test_all_texts_of_a_request_count_together_even_if_they_are_truncated():
    tokenizer = bounded(byte_tokenizer(), max_request_bytes=2**20)
    with refused("in all"), truncating(True):
        assert len(tokenizer.encode("a" * 100_000)) == 100_000
        tokenizer.encode("a" * 100_000)
    with as_request():
        assert tokenizer.encode("a")


def test_the_event_loop_tokenizes_no_long_text():
    async def encode():
        bounded(trained("llama3")).encode(" " * 70_000)

    with refused("not tokenized here"):
        asyncio.run(encode())


def test_the_base_models_template_is_stopped_on_a_chat_that_takes_it_too_long():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{% for n in messages %}{{ n.content }}{% endfor %}{% endfor %}"
    )
    chat = [{"role": "user", "content": ""}] * 10_000
    with refused("of CPU time"):
        bounded(tokenizer).apply_chat_template(chat, tokenize=False)


def test_a_panic_is_a_refusal():
    tokenizer = byte_tokenizer()
    backend, pattern = tokenizer.backend_tokenizer, Regex(r"(\w|\w\w|\w)+\d\d\W\W")
    backend.normalizer = normalizers.Replace(pattern, "")
    backend.decoder = decoders.Sequence([decoders.Fuse(), decoders.Replace(pattern, "")])
    tokenizer = bounded(tokenizer)
    with refused("the tokenizer fails"):
        tokenizer.encode("a" * 60)
    with refused("the tokenizer fails"):
        tokenizer.decode(tokenizer.encode("a") * 60)


def test_a_bounded_tokenizer_can_be_pickled():
    tokenizer = bounded(byte_tokenizer())
    assert pickle.loads(pickle.dumps(tokenizer)).encode("ab") == tokenizer.encode("ab")


def test_long_jobs_hold_up_neither_short_ones_nor_another_tenants():
    threads, end = TextThreads(1), threading.Event()
    try:
        with as_request("flood/"):
            flood = [threads.submit(lambda _: end.wait(), "a" * 9999) for _ in range(20)]
            assert threads.submit(len, "a").result(60) == 1
        with as_request("calm/"):
            assert threads.submit(len, "a" * 9999).result(60) == 9999
        assert sum(job.running() for job in flood) <= 1
    finally:
        end.set()
    assert all(job.result(60) for job in flood)


def test_tenants_take_turns_at_short_jobs():
    threads, start, order = TextThreads(1), threading.Event(), []
    with as_request("flood/"):
        threads.submit(start.wait)
        flood = [threads.submit(order.append, "flood") for _ in range(20)]
    with as_request("calm/"):
        threads.submit(order.append, "calm")
    start.set()
    flood[-1].result(60)
    assert order[0] == "calm"
