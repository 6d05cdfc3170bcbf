"""Walks the OpenAPI schema, so that a new route cannot be left open."""

import json
import re

import httpx
import pytest

from adapter_server import RefusalError
from adapter_server.http.routes import ROUTES
from tests.tenants.conftest import API_KEY, Tenant

PROBES = {"/health", "/ping", "/ready", "/readyz"}
# These answer any tenant, and must then show nothing of another.
ABOUT_ONESELF = {
    *("/v1/models", "/v1/adapters", "/v1/slots", "/v1/events", "/v1/usage", "/v1/caller"),
    *("/v1/replicas", "/version", "/docs", "/openapi.json"),
}
_CHAT = [{"role": "user", "content": "a"}]
# Valid bodies, so that a refusal is for the name and not for the form.
_BODY = {"prompt": "a", "messages": _CHAT, "input": "a", "max_tokens": 1, "tokens": [5]}
_BODY |= {"query": "a", "items": ["b"], "label_token_ids": [5], "lora_name": "rival/secret"}

# Our own routes refuse fields that they do not know.
_OWN_BODIES = {
    **dict.fromkeys(("classify", "embeddings", "moderations"), ("input",)),
    "embed": ("texts",),
    "rerank": ("query", "documents"),
    "score": ("queries", "documents"),
}


@pytest.fixture(scope="module")
def routes(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    found = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    assert len(found) > 50
    return [*found, *(("GET", path) for path in ("/metrics", "/docs", "/openapi.json"))]


def walk(caller, routes):
    for method, path in routes:
        body = _BODY | {"model": "rival/secret"}
        body |= {"messages": [_CHAT]} if path.endswith("batch") else {}
        if path == "/v1/responses":
            del body["prompt"]
        if fields := _OWN_BODIES.get(path.rpartition("/")[2]):
            body = {"model": "rival/secret", **dict.fromkeys(fields, "a")}
            body |= {"texts": ["a"]} if "texts" in fields else {}
        if path == "/v1/feedback":
            body = {"id": "cmpl-a", "score": 1}
        if path == "/v1/marks":
            body = {"sources": [["a", {"source": "/a"}]]}
        if path == "/v1/apply":
            body = {"adapters": {"rival/secret": {"current": {"version": 1}}}, "prune": True}
        target = re.sub(r"(?<!keys/)\{(name|model)\}", "rival/secret", path)
        target = re.sub(r"\{\w+\}", "x", target)
        headers = {"X-Amzn-SageMaker-Adapter-Identifier": "rival/secret"}
        sent = None if method in ("GET", "DELETE") else body
        yield method, path, caller.http.request(method, target, json=sent, headers=headers)


def test_with_no_key_a_wrong_one_or_a_revoked_one(server, admin, new_tenant, rival, routes):
    revoked = new_tenant("revoked", "rival/")
    revoked.ask("rival/secret").raise_for_status()
    admin.revoke_key("revoked")
    for caller in (Tenant("", server.url), Tenant("ask_guess", server.url), revoked):
        passed = {path for _, path, reply in walk(caller, routes) if reply.status_code != 401}
        assert passed <= PROBES
    assert "revoked" in revoked.ask("base").text


@pytest.mark.parametrize("role", ["use", "manage"])
def test_with_another_tenants_key(admin, new_tenant, rival, routes, role):
    before = admin.get_adapter("rival/secret")
    for method, path, reply in walk(new_tenant(f"nosy-{role}", role=role), routes):
        if path in PROBES or (path in ABOUT_ONESELF and method == "GET"):
            assert reply.status_code != 400 and "rival" not in reply.text, path
        elif path in ("/v1/systemone", "/v1/decisions", "/cohere/v2/chat"):
            assert reply.is_error, path
        else:
            assert reply.status_code in (403, 404), (method, path, reply.text)
    assert admin.get_adapter("rival/secret") == before


def test_a_monitor_key_reads_the_metrics_and_nothing_else(new_tenant, rival, routes):
    replies = walk(new_tenant("prometheus", "", "monitor"), routes)
    passed = {path for _, path, reply in replies if reply.status_code != 403} - PROBES
    assert passed == {"/metrics", "/v1/caller", "/version", "/docs", "/openapi.json"}


def test_what_stays_open(server, rival):
    assert Tenant(API_KEY, server.url).ask("rival/secret").is_success
    assert Tenant(API_KEY, server.url).http.get("/v1/keys").status_code == 401
    preflight = {"Origin": "http://a.test", "Access-Control-Request-Method": "POST"}
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        assert (
            "Access-Control-Allow-Methods"
            in stranger.options("/v1/models", headers=preflight).headers
        )
        assert all(stranger.get(path).is_success for path in ("/health", "/ui", "/ui/main.js"))
        for path in ("/ui/../metrics", "/ui/%2e%2e/metrics", "//metrics", "/health/../metrics"):
            assert stranger.get(server.url + path).status_code == 401
        assert stranger.options("/metrics").status_code == 401


def test_a_train_key_pushes_pauses_and_samples_and_does_nothing_else(new_tenant, rival, routes):
    harmless = [route for route in routes if route[1] not in ("/pause", "/sleep", "/resume")]
    replies = walk(new_tenant("trl", "", "train"), harmless)
    passed = {path for _, path, reply in replies if reply.status_code != 403} - PROBES
    assert passed == {
        *("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/load_lora_adapter"),
        *("/is_paused", "/wake_up", "/is_sleeping", "/server_info"),
        *("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"),
        *("/v1/models", "/v1/models/{model}", "/v1/caller", "/version", "/docs", "/openapi.json"),
    }


def test_a_train_key_changes_nothing_stored_and_takes_no_idle_quota(new_tenant, rival, llama_zoo):
    trainer = new_tenant("pusher", "", "train")
    push = {"lora_name": "rival/secret", "lora_path": str(llama_zoo.loras["qv"])}
    for route in ("/load_lora_adapter", "/v1/unload_lora_adapter"):
        reply = trainer.http.post(route, json=push)
        assert (reply.status_code, "--transient-loads" in reply.text) == (403, True)
    with pytest.raises(RefusalError, match="only a key with a prefix"):
        new_tenant("bounded", "", "train", max_running=1)


def test_an_api_key_controls_neither_the_adapters_nor_the_engine(server, rival, routes):
    replies = walk(Tenant(API_KEY, server.url), routes)
    refused = {path for _, path, reply in replies if reply.status_code == 401}
    assert {"/collective_rpc", "/pause", "/sleep", "/server_info", "/v1/adapters"} <= refused


def test_the_table_has_every_route_that_the_server_lists(routes):
    listed = {(method, path.replace(":path", "")) for method, path in ROUTES}
    assert {*routes} <= listed


def test_a_route_that_the_server_lacks_is_named_as_such(acme):
    reply = acme.http.post("/v1/fine_tuning/jobs", json={})
    assert (reply.status_code, "no route 'POST /v1/fine_tuning/jobs'" in reply.text) == (404, True)
    reply = acme.http.get("/v1/completions")
    assert (reply.status_code, reply.headers["Allow"]) == (405, "POST")


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("/v1/usage?prefix=rival/", "no query option 'prefix'; its options are since"),
        ("/v1/slots?kind=lora", "it takes none"),
        ("/v1/adapters?limit=1&limit=2", "'limit' is given twice"),
    ],
)
def test_a_query_option_is_used_or_refused(acme, target, words):
    reply = acme.http.get(target)
    assert (reply.status_code, words in reply.text) == (400, True), reply.text


def test_each_body_that_holds_settings_is_small(server, acme, routes):
    for count, words in ((200_000, "over the limit"), (5000, "more than 2048 values")):
        body = json.dumps({"aliases": {f"!{at}": 0 for at in range(count)}})
        for method, target in (
            ("PATCH", "/v1/adapters/acme/bot"),
            ("PUT", "/v1/adapters/acme/bot"),
            ("POST", "/v1/adapters/acme/bot/rollback"),
            ("GET", "/v1/adapters"),
        ):
            reply = acme.http.request(method, target, content=body)
            assert (reply.status_code, words in reply.text) == (413, True), reply.text
