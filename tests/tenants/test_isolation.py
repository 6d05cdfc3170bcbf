"""To a tenant, other tenants' names, cache blocks and responses do not exist."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from adapter_server import RefusalError
from tests.support.activated import INVOCATION, activated_zoo, cached_tokens
from tests.support.parity import TOLERANCES, gap_to_peft, random_tokens
from tests.support.server import run_cli, wait_until
from tests.tenants.conftest import ADMIN_KEY


def test_a_tenant_gets_its_own_adapter_and_the_base_model(acme, llama_zoo):
    prompt, greedy = (
        random_tokens("own", 20),
        {"temperature": 0, "logprobs": 0, "return_token_ids": True},
    )
    for model, source in (("acme/bot", "qv"), ("base", "base")):
        choice = acme.ask(model, prompt, **greedy).json()["choices"][0]
        assert gap_to_peft(llama_zoo, source, prompt, choice) <= TOLERANCES["float32"]
    body = {"model": "acme/bot", "max_tokens": 1, "messages": [{"role": "user", "content": "a"}]}
    sent = acme.http.build_request(
        "POST", "/v1/messages", json=body, headers={"x-api-key": acme.key}
    )
    del sent.headers["authorization"]
    assert acme.http.send(sent).is_success


def test_a_foreign_name_is_refused_exactly_as_one_that_does_not_exist(acme, rival):
    def refusals(name):
        replies = [acme.ask(model) for model in (name, f"{name}@1", f"acme/bot+{name}")]
        for body in ({"merge": {name: 1}}, {"compose": ["acme/bot", name]}):
            replies.append(acme.http.put("/v1/adapters/acme/copy", json=body))
        return [(reply.status_code, reply.text.replace(name, "")) for reply in replies]

    assert refusals("rival/secret") == refusals("rival/absent")
    assert {status for status, _ in refusals("rival/secret")} == {404}
    assert "rival" not in acme.ask("acme/secret").text
    assert "did you mean 'acme/bot'" in acme.ask("acme/bott").text


def test_a_tenant_names_no_source_and_sees_none(admin, server, acme, rival, llama_zoo):
    source = {"source": str(llama_zoo.loras["qv"])}
    assert acme.http.put("/v1/adapters/acme/x", json=source).status_code == 403
    for keep in (True, False):
        assert (
            acme.http.patch("/v1/adapters/acme/bot", json={"keep_loaded": keep}).status_code == 403
        )
    server.http.put("/v1/adapters/acme/given", json=source).raise_for_status()
    admin.merge_adapters("acme/mixed", {"rival/secret": 0.5, "acme/bot": 0.5})
    assert admin.get_adapter("acme/given").versions[0].source == source["source"]
    shown = acme.http.get("/v1/adapters").text + acme.http.get("/v1/events").text
    assert "acme/mixed" in shown and "rival" not in shown and source["source"] not in shown


def test_tenants_share_no_cache_blocks(acme, rival, new_tenant):
    prompt = random_tokens("salted", 300)

    def cached(tenant, **fields):
        return tenant.ask("base", prompt, **fields).json()["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert [cached(acme), cached(rival), cached(rival, cache_salt="acme")] == [0, 0, 0]
    assert cached(new_tenant("acme-app", "acme/", "use")) > 0


def test_an_activated_lora_shares_blocks_within_its_tenant_alone(new_tenant, llama_zoo):
    folder = activated_zoo(llama_zoo.model, llama_zoo.folder).loras["guard"]
    prompt, found = random_tokens("invoking", 300) + INVOCATION, []
    for name in ("first", "second"):
        tenant = new_tenant(name)
        tenant.client.add_adapter(f"{name}/guard", folder)
        found += [cached_tokens(tenant.ask(m, prompt).json()) for m in (f"{name}/guard", "base")]
    assert found == [0, 288, 0, 288]


def test_tenants_share_no_stored_responses(acme, rival):
    body = {"model": "base", "input": "a", "max_output_tokens": 2, "request_id": "resp_same"}
    stored = acme.http.post("/v1/responses", json=body).json()["id"]
    assert rival.http.get(f"/v1/responses/{stored}").status_code == 404
    assert rival.http.post(f"/v1/responses/{stored}/cancel").status_code == 404
    follow_up = {
        "model": "base",
        "input": "b",
        "max_output_tokens": 1,
        "previous_response_id": stored,
    }
    assert rival.http.post("/v1/responses", json=follow_up).status_code == 404
    rival.http.post("/v1/responses", json=body | {"max_output_tokens": 5}).raise_for_status()
    assert acme.http.get(f"/v1/responses/{stored}").json()["max_output_tokens"] == 2
    assert acme.http.post("/v1/responses", json=follow_up).is_success


def test_max_running_counts_streams_and_background_responses(server, new_tenant, acme):
    tenant = new_tenant("narrow", max_running=2)
    assert all(tenant.ask("base", max_tokens=1).is_success for _ in range(5))
    background = {"model": "base", "input": "a", "max_output_tokens": 3, "background": True}
    with ThreadPoolExecutor(2) as pool:
        with server.paused():
            tenant.http.post("/v1/responses", json=background).raise_for_status()
            both = [pool.submit(tenant.ask, "base", stream=True) for _ in range(2)]
            wait_until(lambda: any(each.done() for each in both))
        refused, served = sorted((each.result() for each in both), key=lambda r: r.is_success)
    assert (refused.status_code, refused.headers["Retry-After"], served.status_code) == (
        429,
        "1",
        200,
    )
    with ThreadPoolExecutor(2) as pool:
        wait_until(lambda: all(r.is_success for r in pool.map(tenant.ask, ["base"] * 2)))


def test_quotas_hold_before_a_body_is_sent_and_under_parallel_uploads(
    server, new_tenant, llama_zoo
):
    folder = llama_zoo.loras["qv"]
    size = (folder / "adapter_model.safetensors").stat().st_size
    tenant = new_tenant("small", max_adapters=5, max_bytes=int(2.6 * size))

    def begin_upload(name, length):
        line = socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=30)
        head = (
            f"PUT /v1/adapters/{name} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {tenant.key}\r\n"
        )
        head += f"Content-Type: multipart/form-data; boundary=b\r\nContent-Length: {length}\r\n"
        line.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        return line

    with begin_upload("small/a", 2 * size) as first:
        assert b" 100 " in first.recv(200)
        with begin_upload("small/b", size) as second:
            assert b" 403 " in second.recv(200)

    def fill():
        with ThreadPoolExecutor(6) as pool:
            adds = [
                pool.submit(tenant.client.add_adapter, f"small/{at}", folder) for at in range(6)
            ]
        assert all("max_bytes" in str(add.exception()) for add in adds if add.exception())
        return len(tenant.client.list_adapters()) >= 2

    wait_until(fill)
    kept = tenant.client.list_adapters()
    assert len(kept) == 2
    assert tenant.client.add_adapter(kept[0].name, folder).added_version == 1
    with pytest.raises(RefusalError, match="max_bytes"):
        tenant.client.add_adapter(
            kept[0].name, llama_zoo.save_lora("same-size", r=4, target_modules=["q_proj", "v_proj"])
        )
    with pytest.raises(RefusalError, match="max_bytes"):
        tenant.client.merge_adapters("small/merged", {kept[0].name: 1})
    tenant.client.remove_adapter(kept[0].name)
    assert tenant.client.add_adapter("small/again", folder).version == 1


@pytest.mark.slow
def test_the_commands_for_keys(server, acme):
    def cli(*arguments, key=ADMIN_KEY):
        return run_cli(*arguments, "--url", server.url, env={"ADAPTER_SERVER_KEY": key})

    terms = ["--prefix", "acme/", "--max-running", 3, "--expires-at", "2999-01-01T00:00Z"]
    secret = cli("keys", "create", "typed", *terms).stdout.strip()
    assert "acme/bot" in cli("list", key=secret).stdout
    assert "role use may not" in cli("remove", "acme/bot", key=secret).stderr
    assert "max_running=3" in cli("keys", "list").stdout
    assert json.loads(cli("keys", "revoke", "typed", "--json").stdout)["revoked_at"]
    assert "was revoked" in cli("list", key=secret).stderr
    assert secret not in server.log
