"""Keys, sources and listings on the server with 10,000 adapters."""

import pytest

from tests.clients.conftest import ADMIN_KEY, MANY
from tests.support.server import run_cli

pytestmark = pytest.mark.slow


def test_a_middleware_sees_only_the_callers_own_key(server):
    reply = server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1})
    assert (reply.status_code, reply.headers["X-Seen-Key"]) == (200, f"Bearer {ADMIN_KEY}")


def test_a_body_is_not_looked_at_before_its_key(server):
    body, stranger = {"prompt": "a", "soft_prompt": "bad"}, {"Authorization": "Bearer no"}
    for route in ("/v1/completions", "/tokenize"):
        assert server.http.post(route, json=body, headers=stranger).status_code == 401
    assert server.http.post("/tokenize", json=body).json()["count"] == 1


def test_hub_sources_can_be_turned_off(server):
    reply = server.http.put("/v1/adapters/x", json={"source": "team/adapter"})
    assert (reply.status_code, "--no-hub-sources" in reply.text) == (403, True)


def test_verify_takes_the_admin_key(server, llama_zoo):
    flags = ["--source", llama_zoo.loras["qv"], "--url", server.url, "--admin-key", ADMIN_KEY]
    result = run_cli("verify", "qv", *flags)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_model_list_comes_whole_in_parts(server):
    reply = server.http.get("/v1/models")
    assert "Content-Length" not in reply.headers
    assert sum(card["id"].startswith("zoo/") for card in reply.json()["data"]) == MANY
