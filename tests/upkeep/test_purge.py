"""Offboarding a tenant from a local store."""

import csv
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from adapter_commons.errors import RefusalError
from tests.support.parity import random_tokens
from tests.support.server import wait_until
from tests.support.upkeep import assert_answers_as, files_with

PROMPT = random_tokens("purge", 300)


def cached(tenant):
    return tenant.ask("base", PROMPT).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_nothing_of_the_tenant_stays_and_all_of_the_others_does(
    server, cli, admin, new_tenant, llama_zoo, folders, store, tmp_path
):
    leaving, branch = new_tenant("zorblax"), new_tenant("zorblax-eu", "zorblax/eu/")
    staying = new_tenant("neighbour", "zorblaX/")
    admin.set_quota("zorblax/", max_adapters=9)
    admin.rotate_key("zorblax")
    leaving.client.add_adapter("zorblax/own", folders["twin-a"], labels={"plan": "quuxmerger"})
    leaving.client.add_adapter("zorblax/lora", folders["ends"])
    leaving.client.add_adapter("zorblax/gone", folders["short"])
    leaving.client.remove_adapter("zorblax/gone")
    branch.client.add_adapter("zorblax/eu/same", folders["twin-b"])
    staying.client.add_adapter("zorblaX/same", folders["twin-b"])
    server.http.post("/v1/unload_lora_adapter", json={"lora_name": "zorblax/lora"})
    digests = [a.digest for a in admin.list_adapters(hidden=True) if a.name == "zorblax/lora"]
    digests.append(admin.get_adapter("zorblax/own").digest)
    rows = load_file(folders["twin-a"] / "adapter_model.safetensors")["prompt_embeddings"]
    leaving.client.send_feedback(leaving.ask("zorblax/own").json()["id"], 1)
    stored = leaving.http.post("/v1/responses", json={"input": "a", "max_output_tokens": 1})
    branch.ask("zorblax/eu/same"), server.complete("zorblax/own", [5])
    assert [cached(leaving), cached(leaving) > 0] == [0, True]
    needles = [b"zorblax", b"quuxmerger", rows[0].numpy().tobytes(), *map(str.encode, digests)]
    assert all(files_with(needle, store) for needle in needles)
    admins = sum(row.requests for row in admin.list_usage() if row.key == "admin")

    asked = cli("purge", "zorblax/")
    assert (asked.returncode, "--yes" in asked.stderr) == (1, True)
    assert "3 adapters" in asked.stdout and "2 keys: zorblax zorblax-eu" in asked.stdout
    assert leaving.ask("base").is_success
    done = cli("purge", "zorblax/", "--yes", "--usage", tmp_path / "usage.csv")

    assert done.returncode == 0, done.stdout + done.stderr
    assert {needle: files_with(needle, store) for needle in needles} == {n: [] for n in needles}
    with (tmp_path / "usage.csv").open() as file:
        billed = {(row["key"], row["model"]): row["requests"] for row in csv.DictReader(file)}
    assert billed == {
        ("zorblax", "zorblax/own"): "1",
        ("admin", "zorblax/own"): "1",
        ("zorblax", "base"): "4",
        ("zorblax-eu", "zorblax/eu/same"): "1",
    }
    assert sum(row.requests for row in admin.list_usage() if row.key == "admin") == admins
    assert (leaving.ask("base").status_code, branch.ask("base").status_code) == (401, 401)
    assert "zorblax" not in "".join(
        server.http.get(route).text
        for route in ("/metrics", "/v1/keys", "/v1/quotas", "/v1/models")
    )
    assert_answers_as(server, "zorblaX/same", llama_zoo, "twin-b")
    assert [event.action for event in admin.list_events("neighbour")] == ["create_key"]

    successor = new_tenant("zorblax")
    assert cached(successor) == 0
    assert successor.http.get(f"/v1/responses/{stored.json()['id']}").status_code == 404
    assert [row.requests for row in successor.client.list_usage()] == [1]
    assert successor.client.list_events() == []
    assert successor.client.add_adapter("zorblax/own", folders["short"]).version == 2


def test_a_request_that_runs_meanwhile_is_on_the_invoice(server, admin, new_tenant, tmp_path):
    tenant = new_tenant("lingering")
    with ThreadPoolExecutor() as pool:
        with server.paused():
            running = pool.submit(tenant.ask, "base")
            wait_until(lambda: server.metric("vllm:num_requests_waiting"))
            purging = pool.submit(admin.purge, "lingering/", tmp_path / "usage.csv")
            wait_until(lambda: tenant.http.get("/v1/models").status_code == 401)
            time.sleep(1)
            assert not purging.done()
        assert running.result().is_success
        assert [row.completion_tokens for row in purging.result().usage] == [3]


def test_nothing_goes_unless_the_prefix_and_the_usage_file_are_right(admin, new_tenant, tmp_path):
    tenant = new_tenant("careful")
    (taken := tmp_path / "usage.csv").write_text("last month")
    for prefix, file in (("", None), ("/", None), ("careful", None), ("careful/", taken)):
        with pytest.raises(RefusalError, match=r"no prefix|cannot be written"):
            admin.purge(prefix, file)
    assert tenant.ask("base").is_success and taken.read_text() == "last month"


def test_the_plan_names_what_others_lose_and_what_stays(admin, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    admin.add_adapter("lender/a", folders["qv"])
    admin.merge_adapters("borrowed", {"lender/a": 1})
    admin.merge_adapters("twice", {"borrowed": 1})
    admin.update_adapter("lender/a", shared=True)
    plan = admin.plan_purge("lender/")
    assert (plan.shared, plan.derived) == (["lender/a"], ["borrowed@1", "twice@1"])
    assert admin.purge("lender/").unfinished == admin.purge("lender/").unfinished == []
