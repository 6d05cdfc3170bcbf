"""What every runner must do with `score_from`."""

from tests.support.activated import cached_tokens
from tests.support.parity import TOLERANCES, concurrently, gap_to_peft, random_tokens


def score(server, zoo, model, prompt, first, dtype="float32", new=1):
    """Checks the scores, and returns how many tokens came from the cache."""
    # With `return_token_ids`, vLLM 0.36 echoes no logprobs.
    ids = {"return_token_ids": False, "return_tokens_as_token_ids": True}
    reply = server.complete(model, prompt, echo=True, max_tokens=new, score_from=first, **ids)
    choice, nulls = reply["choices"][0], max(first, 1)
    generated = choice["logprobs"]["tokens"][len(prompt) :]
    choice["token_ids"] = [int(token.removeprefix("token_id:")) for token in generated]
    scores = choice["logprobs"]["token_logprobs"]
    assert [each is None for each in scores] == [True] * nulls + [False] * (
        len(prompt) + new - nulls
    )
    gap = gap_to_peft(zoo, model, prompt, choice)
    assert gap <= TOLERANCES[dtype], (model, first, gap)
    return cached_tokens(reply)


def assert_scoring(server, zoo, models, dtype="float32"):
    """For a server with `TIGHT_FLAGS`, whose steps have 72 tokens and whose blocks have 32."""
    for model in models:
        prompt = random_tokens(f"scored {model}", 100)
        virtual = sum(server.show(name).get("virtual_tokens") or 0 for name in model.split("+"))
        assert score(server, zoo, model, prompt, 90, dtype) == 0
        # The token before the first scored one must be computed, though its block is cached.
        edge = 64 + -virtual % 32
        assert score(server, zoo, model, prompt, edge + 1, dtype) == edge
        assert score(server, zoo, model, prompt, edge, dtype) == edge - 32
    cases = [(model, first) for model, first in zip(models, (99, 2, 0, 40) * 9, strict=False)]
    prompt = random_tokens("scored together", 100)
    concurrently(lambda model, first: score(server, zoo, model, prompt, first, dtype), cases)
