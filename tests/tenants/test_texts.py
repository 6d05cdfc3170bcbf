"""What a tenant's texts and tokenizers may cost, on every route."""

import pytest

from adapter_server import RefusalError
from tests.support import tokenizers as own
from tests.support.models import CONTEXT, byte_tokenizer
from tests.support.zoo import Zoo

HUGE = "lorem ipsum " * 250_000
CHAT = [{"role": "user", "content": HUGE}]
SCORED = {"label_token_ids": [5, 6]}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/tokenize", {"prompt": HUGE}),
        ("/tokenize", {"messages": CHAT}),
        ("/detokenize", {"tokens": [5] * 500_000}),
        ("/v1/messages/count_tokens", {"messages": CHAT}),
        ("/generative_scoring", {"query": HUGE, "items": ["a"], **SCORED}),
        ("/generative_scoring", {"query": "a", "items": [HUGE[:30_000]] * 100, **SCORED}),
        ("/v1/completions", {"prompt": HUGE, "truncate_prompt_tokens": 8}),
        ("/v1/completions", {"prompt": [HUGE[:30_000]] * 100, "truncate_prompt_tokens": 8}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_a_huge_text_is_refused_with_the_bound(acme, route, body):
    reply = acme.http.post(route, json={"model": "acme/bot", **body})
    assert reply.status_code == 400, reply.text[:300]
    assert "shorten" in reply.text or "reduce the length" in reply.text


@pytest.mark.parametrize("side", [None, "left", "right"])
def test_a_long_text_is_truncated_exactly(acme, side):
    text = "".join(map(str, range(40_000)))
    options = {"truncate_prompt_tokens": 40, "truncation_side": side, "return_token_ids": True}
    (choice,) = acme.ask("base", text, **options).raise_for_status().json()["choices"]
    kept = text[:40] if side == "right" else text[-40:]
    assert choice["prompt_token_ids"] == byte_tokenizer().encode(kept)


def test_a_text_beyond_the_context_can_still_be_counted(acme):
    reply = acme.http.post("/tokenize", json={"model": "base", "prompt": "a" * 9 * CONTEXT})
    assert reply.json()["count"] == 9 * CONTEXT


@pytest.mark.parametrize("changes", [own.BACKTRACKING, own.TENFOLD], ids=["decoder", "normalizer"])
def test_a_costly_tokenizer_is_refused_when_it_is_added(acme, tiny_llama, tmp_path, changes):
    zoo = Zoo(tiny_llama, tmp_path)
    zoo.add_lora("plain", target_modules=["q_proj"])
    folder = own.with_steps(own.beside(zoo, "plain", "costly", own.with_end_token), changes)
    with pytest.raises(RefusalError, match="could hold up other requests"):
        acme.client.add_adapter("acme/costly", folder)
