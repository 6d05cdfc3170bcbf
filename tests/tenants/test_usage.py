"""Usage must equal what the replies say, and what the engine made for those who left."""

import json
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.support.classifiers import Classifiers
from tests.support.saved import lora
from tests.support.server import wait_until


def totals(tenant):
    return {
        row.model: [row.requests, row.prompt_tokens, row.completion_tokens]
        for row in tenant.client.list_usage()
    }


def test_each_request_counts_once_with_the_tokens_of_its_reply(
    new_tenant, admin, llama_zoo, tmp_path
):
    tenant, expected = new_tenant("billed"), {}
    tenant.client.add_adapter("billed/lora", llama_zoo.loras["qv"])
    tenant.client.add_adapter("billed/soft", llama_zoo.prompts["twin-a"])
    tenant.client.add_adapter(
        "billed/guard", Classifiers(llama_zoo.model, tmp_path).add("g", lora())
    )
    tenant.client.add_adapter("billed/vectors", llama_zoo.loras["qv"], pooling="mean")
    chat = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 4}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    sampled = {"prompt": ["ab", "cde"], "max_tokens": 5, "ignore_eos": True}

    def send(route, model, body):
        reply = tenant.http.post(route, json=body | {"model": model})
        assert reply.is_success, reply.text
        text = reply.text.split("data: ")[-2] if body.get("stream") else reply.text
        usage = json.loads(text)["usage"]
        counts = (
            usage.get("prompt_tokens", usage.get("input_tokens")),
            usage.get("completion_tokens", usage.get("output_tokens")),
        )
        old = expected.get(model, [0, 0, 0])
        expected[model] = [old[0] + 1, old[1] + counts[0], old[2] + counts[1]]
        assert totals(tenant) == expected, (route, body)

    for model in ("base", "billed/lora@1", "billed/lora+billed/soft"):
        send("/v1/completions", model, sampled | {"n": 40})
        send("/v1/completions", model, sampled | streamed)
        send("/v1/completions", model, sampled | {"prompt": "ab", "n": 2, "use_beam_search": True})
        send("/v1/chat/completions", model, chat | {"stop": ["e"]})
        send("/v1/responses", model, {"input": "a", "max_output_tokens": 3})
    send("/classify", "billed/guard", {"input": ["ab", "cde"]})
    send("/v1/embeddings", "billed/vectors", {"input": ["ab", "cde"]})
    send("/rerank", "billed/vectors", {"query": "a", "documents": ["ab", "cde"]})
    assert tenant.ask("billed/absent").status_code == 404
    assert tenant.ask("billed/lora", "a" * 600).status_code == 400
    tenant.http.post("/tokenize", json={"model": "billed/lora", "prompt": "a"}).raise_for_status()
    tenant.client.remove_adapter("billed/lora")
    assert totals(tenant) == expected
    assert {row.model for row in admin.list_usage() if row.key == "billed"} == expected.keys()
    assert totals(new_tenant("billed-app", "billed/", "use")) == {}


@pytest.mark.parametrize("streams", [True, False])
def test_a_request_that_is_given_up_counts_what_was_made(server, new_tenant, llama_zoo, streams):
    name = f"leaving-{streams}"
    tenant, model = new_tenant(name), f"{name}/a" if streams else "base"
    tenant.client.add_adapter(f"{name}/a", llama_zoo.prompts["short"], warm=True)
    before = server.metric("vllm:generation_tokens_total")
    body = {"model": model, "prompt": "abc", "max_tokens": 500, "n": 64, "ignore_eos": True}
    if streams:
        with tenant.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
            next(reply.iter_lines())
    else:
        with closing(HTTPConnection("127.0.0.1", tenant.http.base_url.port)) as line:
            headers = {"Authorization": f"Bearer {tenant.key}", "Content-Type": "application/json"}
            line.request("POST", "/v1/completions", json.dumps(body), headers)
            wait_until(lambda: server.metric("vllm:generation_tokens_total") > before)
    wait_until(lambda: totals(tenant) and server.metric("vllm:num_requests_running") == 0)
    requests, prompt_tokens, made = totals(tenant)[model]
    assert (requests, prompt_tokens) == (1, 3) and 0 < made < 500 * 64
    assert made == server.metric("vllm:generation_tokens_total") - before
