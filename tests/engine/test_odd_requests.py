"""Values at and past every edge. None may kill the engine or disturb a later answer."""

import json

import psutil
import pytest

from tests.support.parity import assert_parity
from tests.support.server import ONE_PROCESS, SMALL_CACHE, Server, wait_until

pytestmark = pytest.mark.slow
HUGE = 10**30
ODD_FIELDS = [
    *({"prompt": prompt} for prompt in ([], [[]], [-1], [320], [HUGE], "\ud800", "\0", [5] * 511)),
    *({"logit_bias": {key: 1}} for key in ("-1", "320", str(HUGE), "x")),
    {"logit_bias": {"5": float("nan")}},
    *({"allowed_token_ids": ids} for ids in ([], [-1], [320], [2])),
    *({"stop_token_ids": [token], "min_tokens": 2} for token in (-1, -1000, 320, HUGE)),
    {"allowed_token_ids": [2], "min_tokens": 2},
    *({"logprob_token_ids": [token], "logprobs": 1} for token in (-1, 320)),
    *({name: value} for name in ("logprobs", "prompt_logprobs") for value in (-1, -2, 321)),
    *({name: HUGE} for name in ("seed", "top_k", "priority", "max_tokens", "n", "min_tokens")),
    *({"top_k": value, "temperature": 1} for value in (2**31, 2**63 - 1)),
    *({"seed": value, "temperature": 1} for value in (-(2**63), 2**63 - 1)),
    *(
        {"temperature": 1, name: value}
        for name in ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty")
        for value in (1e-300, 1e-40, 1e300, float("inf"), float("nan"))
    ),
    *({"bad_words": [word]} for word in ("", " ", "a" * 2000)),
    *({"cache_salt": salt} for salt in ("", "\ud800", "s" * 100_000)),
    *({"vllm_xargs": {"a": value}} for value in (HUGE, "\ud800", [1])),
    *({"kv_transfer_params": value} for value in ({"do_remote_prefill": True}, {"a": HUGE})),
    *({"truncate_prompt_tokens": value} for value in (0, -2, HUGE)),
    *({"structured_outputs": v} for v in ({"regex": "("}, {"choice": []}, {"grammar": "root ::="})),
    {"structured_outputs": {"choice": ["a"]}, "allowed_token_ids": [5]},
    {"routed_experts_prompt_start": HUGE},
    {"use_beam_search": True, "n": 200},
    {"echo": True, "max_tokens": 0, "logprobs": 0, "prompt": [5]},
    {"stop": [""]},
    {"request_id": "\ud800"},
]


def test_odd_requests_leave_the_engine_alive_and_right(llama_zoo):
    headers = {"Content-Type": "application/json"}
    # Or it might exit before `/health` can be asked.
    env = {"VLLM_KEEP_ALIVE_ON_ENGINE_DEATH": "1", **ONE_PROCESS}
    with Server([*llama_zoo.flags(), "--dtype", "float32", *SMALL_CACHE], env) as server:
        for fields in ODD_FIELDS:
            for model in ("base", "wide+twin-a", "ends+prefix"):
                body = json.dumps({"model": model, "prompt": "abc", "max_tokens": 4, **fields})
                server.http.post("/v1/completions", content=body, headers=headers)
                probe = server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1})
                assert probe.status_code == 200, body[:200]
        assert server.show("wide")["use"]["active"] == 0
        assert_parity(server, llama_zoo, ["base", "wide+twin-a", "ends+prefix", "long"])

        # Had one killed it, a load balancer would have seen that.
        assert server.http.get("/health").status_code == 200
        for child in psutil.Process(server.process.pid).children(recursive=True):
            child.kill()
        wait_until(lambda: server.http.get("/health").status_code == 503)
