"""The admin routes' access rules and shapes, and the commands that use them."""

import json
import shutil
import socket

import pytest

from tests.live.conftest import ADMIN_KEY, API_KEY
from tests.support.server import run_cli

ROUTES = [
    ("GET", "/v1/adapters"),
    ("GET", "/v1/adapters/{name}"),
    ("PUT", "/v1/adapters/{name}"),
    ("DELETE", "/v1/adapters/{name}"),
    ("POST", "/v1/adapters/{name}/rollback"),
    ("POST", "/v1/load_lora_adapter"),
    ("POST", "/v1/unload_lora_adapter"),
    ("POST", "/v1/activations"),
]


@pytest.mark.parametrize(("method", "route"), ROUTES)
def test_each_route_is_documented_and_needs_the_admin_key(server, method, route):
    assert method.lower() in server.http.get("/openapi.json").json()["paths"][route]
    for key in ("none", API_KEY, ADMIN_KEY[:-1]):
        headers = {"Authorization": f"Bearer {key}"}
        reply = server.http.request(method, route.format(name="x"), json={}, headers=headers)
        assert reply.status_code == 401
    assert server.http.get("/v1/models", headers={"Authorization": f"Bearer {API_KEY}"}).is_success


def test_the_listing_is_paged(server, folders):
    for name, source in [("c", "short"), ("a", "qv"), ("b", "p-tuned")]:
        server.add(name, folders[source])
    first = server.http.get("/v1/adapters?limit=2").json()
    assert (first["total"], first["has_more"]) == (3, True)
    assert [(e["name"], e["kind"], e["rank"], e["virtual_tokens"]) for e in first["data"]] == [
        ("a", "lora", 4, None),
        ("b", "soft_prompt", None, 20),
    ]
    rest = server.http.get("/v1/adapters?limit=2&after=b").json()
    assert ([entry["name"] for entry in rest["data"]], rest["has_more"]) == (["c"], False)
    assert server.http.get("/v1/adapters?limit=1001").status_code == 400


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("a+b", {"json": {"source": "x"}}, "cannot name an adapter"),
        ("x" * 129, {"json": {"source": "x"}}, "at most 128"),
        ("base", {"json": {"source": "x"}}, "base model's name"),
        ("x", {"json": {"path": "x"}}, "fields source, task, scale, label_names"),
        ("x", {"content": "{"}, "Invalid JSON"),
        ("x", {"json": {"source": "a\0b"}}, "NUL"),
        ("x", {"files": {"file": ("notes.txt", b"")}}, "0 files named adapter_config.json"),
        ("x", {"content": "?", "headers": {"Content-Type": "multipart/form-data"}}, "malformed"),
    ],
)
def test_a_bad_add_is_explained(server, name, options, words):
    reply = server.http.put(f"/v1/adapters/{name}", **options)
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]


def test_vllms_load_and_unload_routes(server, home, folders, answers_as):
    def load(source, **options):
        path = shutil.copytree(folders[source], home / "root" / "legacy", dirs_exist_ok=True)
        body = {"lora_name": "sql", "lora_path": str(path), **options}
        return server.http.post("/v1/load_lora_adapter", json=body)

    assert load("qv").text == "Success: LoRA adapter 'sql' added successfully."
    assert load("wide").status_code == 400
    answers_as("sql", "qv")
    assert load("wide", load_inplace=True).is_success
    answers_as("sql", "wide")
    body = {"lora_name": "sql", "lora_int_id": 1}
    unloaded = server.http.post("/v1/unload_lora_adapter", json=body)
    assert unloaded.text == "Success: LoRA adapter 'sql' removed successfully."
    assert "'sql'" in server.refusal("/v1/unload_lora_adapter", 404, **body)
    assert "'sql'" in server.refusal("/v1/completions", 404, model="sql", prompt="a")
    assert load("qv").is_success
    answers_as("sql@2", "wide")
    assert load("wide", load_inplace=True).text.endswith("successfully. Dropped sql@1.")
    assert "whole name" in server.refusal("/v1/unload_lora_adapter", 400, lora_name="sql@2")
    assert server.http.delete("/v1/adapters/sql").json()["dropped_versions"] == [2, 3, 4]


def test_the_commands(server, folders, answers_as):
    env = {"ADAPTER_SERVER_URL": f"{server.url}/v1", "ADAPTER_SERVER_ADMIN_KEY": ADMIN_KEY}

    def cli(*arguments, status=0, **more_env):
        result = run_cli(*arguments, env=env | more_env)
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr
        return result

    added = cli("add", "cli", folders["short"], TTY_COMPATIBLE="1", TERM="xterm")
    assert "Serving cli@1: soft prompt, 3 tokens" in added.stdout
    assert "100%" in added.stderr
    assert json.loads(cli("add", "cli", folders["qv"], "--json").stdout)["version"] == 2
    assert "cli 2 LoRA, rank 4" in " ".join(cli("list").stdout.split())
    assert [entry["name"] for entry in json.loads(cli("list", "--json").stdout)] == ["cli"]
    assert "cli@1" in cli("rollback", "cli").stdout
    assert "1 (current)" in cli("show", "cli").stdout
    answers_as("cli", "short")

    assert "--max-prompt-adapter-tokens 100" in cli("add", "cli", folders["long"], status=1).stderr
    assert "--admin-key" in cli("remove", "cli", "--admin-key", API_KEY, status=1).stderr
    assert cli("remove", "cli").stdout == "Removed cli (cli@1, cli@2)\n"
    assert cli("show", "cli", "--json", status=1).stdout == ""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{closed.getsockname()[1]}"
        assert "no Adapter Server answered" in cli("list", "--url", url, status=3).stderr


def test_a_request_that_reaches_no_adapter_is_no_use_of_it(server, folders):
    server.add("idle", folders["qv"])
    for route in ("/v1/completions", "/v1/nowhere"):
        assert server.http.post(route, json={"model": "idle", "prompt": {}}).is_client_error
    assert server.show("idle")["use"]["requests"] == 0
