"""What every runner must get right when requests that could harm each other run together."""

from tests.support.hostile import RARE_TOKEN
from tests.support.parity import TOLERANCES, assert_parity, concurrently, gap_to_peft, random_tokens

_OVERFLOWING = ("diverged", "hot-head", "flat", "hot-prefix")


def assert_overflows_fail_alone(server, zoo, hostile, rounds=3, dtype="float32"):
    """For a server with few KV blocks, so that innocent requests get those of the others."""

    def ask(model, prompt):
        if model not in hostile:
            return server.complete(model, prompt)["choices"][0]
        body = {"model": model, "prompt": prompt, "max_tokens": 4}
        return server.http.post("/v1/completions", json=body)

    for name, folder in hostile.items():
        server.add(name, folder)
    models = [*_OVERFLOWING, "base", "wide", "short", "prefix", "base"]
    for at in range(rounds):
        cases = [(m, random_tokens(f"{at} {i}", 5 + 11 * i)) for i, m in enumerate(models)]
        for (model, prompt), reply in zip(cases, concurrently(ask, cases), strict=True):
            if model in hostile:
                assert reply.status_code == 400, (model, reply.text)
                assert f"'{model}@" in reply.text
                assert "overflow" in reply.text
            else:
                assert gap_to_peft(zoo, model, prompt, reply) <= TOLERANCES[dtype], model
    assert_parity(server, zoo, ["base"] * 8, dtype=dtype, seed="afterwards")
    assert_a_spoilt_beginning_is_not_reused(server)


def assert_a_spoilt_beginning_is_not_reused(server):
    """A NaN spoils earlier tokens of its own prefill, in blocks that the prefix cache keeps."""
    start = random_tokens("spoilt", 40)
    for model in ("rare", "rare+prefix"):
        alone = server.complete(model, start, cache_salt="alone", max_tokens=1)
        body = {"model": model, "prompt": [*start, RARE_TOKEN, 5], "max_tokens": 1}
        assert "overflow" in server.refusal("/v1/completions", 400, **body)
        after = server.complete(model, start, max_tokens=1)
        assert after["choices"][0]["token_ids"] == alone["choices"][0]["token_ids"]


def assert_seeds_hold(server, max_tokens=12):
    """Steps are short, so these prompts are split, and differently in a crowd."""
    # They repeat themselves, which gives n-gram speculation something to propose.
    cases = [(m, random_tokens(m, 20) * 7) for m in ("base", "wide", "long")]

    def sample(model, prompt, salt):
        options = {"seed": 7, "temperature": 0.7, "max_tokens": max_tokens, "cache_salt": salt}
        return server.complete(model, prompt, **options)["choices"][0]["token_ids"]

    alone = [sample(*case, "alone") for case in cases]
    assert [sample(*case, "alone") for case in cases] == alone
    assert concurrently(sample, [(*case, "crowd") for case in cases]) == alone


def assert_logprobs_are_ones_own(server):
    """Needs `CAN_PAUSE`. A request for certain tokens' logprobs shares each step."""
    prompt = random_tokens("logprobs", 4) * 2
    plain = {"return_tokens_as_token_ids": True}
    cases = [({"logprobs": 3},), ({"logprobs": 1, "logprob_token_ids": [11, 12, 13, 14]},)]

    def tops(options):
        choice = server.complete("base", prompt, **plain, **options)["choices"][0]
        return [set(top) for top in choice["logprobs"]["top_logprobs"]]

    alone = [tops(*case) for case in cases]
    assert all({"token_id:11", "token_id:14"} <= top for top in alone[1])
    assert server.together(tops, cases) == alone
