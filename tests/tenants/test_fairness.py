"""What one tenant's flood may take. The benchmarks have the times; these tests count tokens."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.parity import TOLERANCES, gap_to_peft, random_tokens
from tests.support.server import wait_until

BATCH, LONG = 128, 200
GREEDY = {"temperature": 0, "logprobs": 0, "return_token_ids": True}


def running(server):
    return server.metric("vllm:num_requests_running")


def ended(server):
    return server.metric("vllm:request_success_total")


def test_a_newcomer_is_served_before_a_full_batch_ends_and_no_answer_changes(
    server, acme, rival, llama_zoo
):
    prompt, before = random_tokens("flood", 8), ended(server)
    pushed_out = server.metric("vllm:num_preemptions_total")
    with ThreadPoolExecutor(1) as pool:
        prompts = [prompt] * (BATCH + 2)
        flood = pool.submit(rival.ask, "rival/secret", prompts, max_tokens=LONG, **GREEDY)
        # Alone, it has the whole engine.
        wait_until(lambda: running(server) == BATCH)
        calm = acme.ask("acme/bot", prompt, **GREEDY).json()["choices"][0]
        assert ended(server) - before <= 1
    assert server.metric("vllm:num_preemptions_total") > pushed_out
    assert gap_to_peft(llama_zoo, "qv", prompt, calm) <= TOLERANCES["float32"]
    choices = flood.result().json()["choices"]
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 1
    assert gap_to_peft(llama_zoo, "wide", prompt, choices[-1]) <= TOLERANCES["float32"]


@pytest.mark.parametrize("fields", [{"n": 40}, {"prompt": [[5]] * 40}], ids=["n", "prompts"])
def test_max_running_counts_sequences(server, new_tenant, fields, request):
    tenant = new_tenant(f"two-{request.node.callspec.id}", max_running=2)
    with ThreadPoolExecutor(1) as pool:
        with server.paused():
            asked = pool.submit(tenant.ask, "base", **fields)
            wait_until(lambda: server.metric("vllm:num_requests_waiting"))
            assert {server.metric("vllm:num_requests_waiting") for _ in range(5)} <= {1, 2}
        assert len(asked.result().json()["choices"]) == 40


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_outgrows_its_tenants_memory_is_ended(server, acme, stream):
    echo = {"echo": True, "logprobs": 20, "n": 32, "max_tokens": 100, "stream": stream}
    reply = acme.ask("base", random_tokens("large", 300), **echo)
    assert (reply.status_code, "--max-reply-mib" in reply.text) == (200 if stream else 400, True)
    wait_until(lambda: running(server) == 0)
    assert acme.ask("base").is_success


@pytest.mark.parametrize("method", ["PUT", "PATCH"])
def test_a_key_that_is_revoked_while_its_body_arrives_changes_nothing(
    server, admin, new_tenant, llama_zoo, method
):
    name, tenant = f"late-{method}/bot", new_tenant(f"late-{method}")
    before = tenant.client.add_adapter(name, llama_zoo.loras["qv"])
    files = [("files", (f.name, f.read_bytes())) for f in llama_zoo.loras["wide"].glob("adapter_*")]
    body = {"files": files} if method == "PUT" else {"content": json.dumps({"aliases": {"a": 1}})}
    request = tenant.http.build_request(method, f"/v1/adapters/{name}", **body)
    headers = "".join(f"{key}: {value}\r\n" for key, value in request.headers.items())
    with socket.create_connection(("127.0.0.1", request.url.port), timeout=30) as line:
        head = f"{method} {request.url.path} HTTP/1.1\r\n{headers}Expect: 100-continue\r\n\r\n"
        line.sendall(head.encode())
        assert b" 100 " in line.recv(200)
        admin.revoke_key(f"late-{method}")
        # A new key of the same name does not revive the old one.
        new_tenant(f"late-{method}")
        line.sendall(request.read())
        assert b" 401 " in line.recv(200)
    assert admin.get_adapter(name).etag == before.etag
