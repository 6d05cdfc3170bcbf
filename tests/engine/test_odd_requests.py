"""Values at and past every edge. None may kill the engine or disturb a later answer."""

import json

import psutil
import pytest

from tests.support.parity import assert_parity
from tests.support.server import ONE_PROCESS, SMALL_CACHE, Server, wait_until

pytestmark = pytest.mark.slow
HUGE = 10**30
INF, NAN, HALF = float("inf"), float("nan"), "\ud800"
DEEP = json.loads('{"a":' * 700 + "1" + "}" * 700)


def each(name, values, words=None, **others):
    """Cases that get a 400 which has `words`, by default the field's name."""
    return [({name: value, **others}, words or name) for value in values]


def accepted(name, values, **others):
    return [({name: value, **others}, None) for value in values]


SAMPLED, GRAMMAR = {"temperature": 1}, "structured_outputs"
ODD_FIELDS = [
    *each("prompt", ([], [[]], [-1], HALF), "rompt"),
    *each("prompt", ([320], [HUGE]), "vocabulary"),
    *each("prompt", ([5] * 513,), "context length"),
    *accepted("prompt", ("\0",)),
    *each("logit_bias", [{key: 1} for key in ("-1", "320", str(HUGE), "x")]),
    *accepted("logit_bias", [{"5": NAN}]),
    *accepted("bad_words", (["a" * 1000],)),
    *each("bad_words", (["a" * 2000],)),
    *each("bad_words", ([" "],)),
    *each("truncate_prompt_tokens", [0], "rompt"),
    *each("allowed_token_ids", ([], [-1], [320])),
    *accepted("allowed_token_ids", ([2],)),
    *each("allowed_token_ids", ([2],), min_tokens=2),
    *each("stop_token_ids", ([-1], [-1000], [320], [HUGE]), min_tokens=2),
    *each("logprob_token_ids", ([-1], [320]), logprobs=1),
    *each("logprobs", (-1, -2, 321)),
    *each("prompt_logprobs", (-1, -2, 321)),
    *(case for name in ("seed", "priority", "n", "min_tokens") for case in each(name, [HUGE])),
    *each("max_tokens", [HUGE]),
    *each("top_k", [HUGE], **SAMPLED),
    *accepted("top_k", (2**31, 2**63 - 1), **SAMPLED),
    *accepted("seed", (-(2**63), 2**63 - 1), **SAMPLED),
    *each("seed", [2**63 - 1], n=2, **SAMPLED),
    *accepted("temperature", (1e-300, 1e-40)),
    *each("temperature", (1e300, INF, NAN)),
    *(
        case
        for name in ("top_p", "min_p", "presence_penalty")
        for case in (
            *accepted(name, (1e-300, 1e-40), **SAMPLED),
            *each(name, (1e300, INF, NAN), **SAMPLED),
        )
    ),
    *each("repetition_penalty", (1e-300, 1e-40, 1e300, INF, NAN), **SAMPLED),
    *each("bad_words", ([""], [HALF])),
    *each("cache_salt", ("", HALF, "s" * 100_000)),
    *each("vllm_xargs", ({"a": HALF}, {"kv_transfer_params": "x"})),
    *accepted("vllm_xargs", ({"a": [1]},)),
    *accepted("kv_transfer_params", ({"do_remote_prefill": True},)),
    *each("kv_transfer_params", ({"a": HUGE},), "extra_args"),
    *each("vllm_xargs", ({"a": HUGE},), "extra_args"),
    *each("kv_transfer_params", [DEEP]),
    *each("ec_transfer_params", [DEEP]),
    *each("truncate_prompt_tokens", (-2, HUGE)),
    *each(GRAMMAR, ({"json": {"const": HUGE}}, {"json": {"$ref": "#"}})),
    *each(GRAMMAR, ({"grammar": "root ::= root"}, {"choice": ["a" * 2**19]})),
    *each(GRAMMAR, ({"regex": "("}, {"grammar": "root ::= ("}), "rammar"),
    *each(GRAMMAR, ({"choice": []},), "Choice"),
    *each("allowed_token_ids", ([5],), structured_outputs={"choice": ["a"]}),
    *each("routed_experts_prompt_start", [HUGE]),
    *each("n", [200], "logprobs", use_beam_search=True),
    *each("n", [4000], "--max-request-sequences", prompt=["a"] * 8, **SAMPLED),
    *accepted("max_tokens", [0], echo=True, logprobs=0, prompt=[5]),
    *each("stop", ([""], [HALF])),
    *each("request_id", [HALF]),
    *each("session_id", [HALF]),
]


def test_odd_requests_get_an_answer_or_a_reason_and_leave_the_engine_right(llama_zoo):
    headers, wrong = {"Content-Type": "application/json"}, []
    # Or it might exit before `/health` can be asked.
    env = {"VLLM_KEEP_ALIVE_ON_ENGINE_DEATH": "1", **ONE_PROCESS}
    with Server([*llama_zoo.flags(), "--dtype", "float32", *SMALL_CACHE], env) as server:
        for fields, words in ODD_FIELDS:
            for model in ("base", "wide+twin-a", "ends+prefix"):
                body = json.dumps({"model": model, "prompt": "abc", "max_tokens": 4, **fields})
                reply = server.http.post("/v1/completions", content=body, headers=headers)
                if reply.status_code != (400 if words else 200) or (words or "") not in reply.text:
                    wrong.append(f"{body[:150]}: {reply.status_code} {reply.text[:200]}")
                probe = server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1})
                assert probe.status_code == 200, body[:200]
        assert not wrong, "\n".join(wrong)
        assert server.show("wide")["use"]["active"] == 0
        assert_parity(server, llama_zoo, ["base", "wide+twin-a", "ends+prefix", "long"])

        # Had one killed it, a load balancer would have seen that.
        assert server.http.get("/health").status_code == 200
        for child in psutil.Process(server.process.pid).children(recursive=True):
            child.kill()
        wait_until(lambda: server.http.get("/health").status_code == 503)
