"""Two Ray replicas on one PostgreSQL catalog and one bucket."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle, islice
from zipfile import ZipFile

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from adapter_server import Client
from tests.support.browser import (
    add_source,
    button,
    chromium,
    console,
    drop,
    open_adapter,
    try_in_playground,
    version,
)
from tests.support.parity import TOLERANCES, assert_parity, every_model, gap_to_peft, random_tokens
from tests.support.ray_cluster import ADMIN_KEY, REPLICA, RayCluster
from tests.support.server import read_choice, run_cli, still_running, wait_until
from tests.support.zoo import Zoo

pytestmark = pytest.mark.slow
PROMPT = random_tokens("fleet", 30)
SPILL_AT, CLIENTS = 4, 6
ROOT_URL = "s3://adapters/runs"


@pytest.fixture(scope="module")
def fleet(llama_zoo, postgres, s3):
    settings = {
        "model": llama_zoo.model,
        "served-model-name": "base",
        "dtype": "float32",
        "catalog": postgres.new_database(),
        "store": s3.new_prefix(),
        "adapter-roots": [ROOT_URL],
        "max-embedding-adapters": 1,
        "max-request-mib": 1,
        "kv-cache-memory-bytes": "64M",
    }
    with RayCluster(settings, s3.env, user_config={"spill_at": SPILL_AT}) as fleet:
        for name, folder in (llama_zoo.prompts | llama_zoo.loras).items():
            fleet.add(name, folder)
        yield fleet


def ask(fleet, model, **options):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 4, "temperature": 0, "logprobs": 0}
    body |= {"return_token_ids": True, "ignore_eos": True, **options}
    return fleet.http.post("/v1/completions", json=body)


def is_right(zoo, model, reply):
    assert reply.status_code == 200, reply.text
    return gap_to_peft(zoo, model, PROMPT, reply.json()["choices"][0]) <= TOLERANCES["float32"]


def at_both_replicas(fleet, model):
    """One reply from each. More requests than `SPILL_AT` must spill over."""
    replies = {}

    def burst():
        with ThreadPoolExecutor(size := 3 * SPILL_AT) as pool:
            for reply in pool.map(lambda _: ask(fleet, model, max_tokens=40), range(size)):
                replies[reply.headers[REPLICA]] = reply
        return len(replies) == 2

    wait_until(burst)
    return replies.values()


def until_both_have_replied(send):
    """All the replies to `send`. No fixed number of requests is sure to reach both replicas, since
    Ray's router trusts for ten seconds what it last heard of a replica's queue.
    """
    replies = []

    def one_more():
        replies.append(send())
        return len({reply.headers[REPLICA] for reply in replies}) == 2

    wait_until(one_more)
    return replies


@dataclass
class Load:
    replies: list

    def wait_for(self, number):
        wanted = len(self.replies) + number
        wait_until(lambda: len(self.replies) >= wanted)

    def failures(self, zoo):
        """After checking that every other reply is right."""
        right = {(m, str(r.json()["choices"])): r for m, r in self.replies if r.is_success}
        assert all(is_right(zoo, model, reply) for (model, _), reply in right.items())
        return [reply for _, reply in self.replies if not reply.is_success]


@contextmanager
def load(fleet, models):
    done, found = threading.Event(), Load([])

    def client(first):
        for model in islice(cycle(models), first, 2000):
            if done.wait(0.05):
                return
            found.replies.append((model, ask(fleet, model, max_tokens=24)))

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, first) for first in range(CLIENTS)]
        try:
            found.wait_for(CLIENTS)
            yield found
        finally:
            done.set()
    for finished in clients:
        finished.result()


def test_the_cluster_listens_on_loopback_only(fleet):
    sockets = [found for process in fleet.processes() for found in process.net_connections("tcp")]
    addresses = {found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}


def test_what_one_replica_adds_the_other_serves_at_once(fleet, llama_zoo, folders):
    names = (f"new-{at}" for at in count())

    def crosses(source):
        added = fleet.upload(name := next(names), folders[source])
        reply = ask(fleet, name)
        assert is_right(llama_zoo, source, reply)
        return added.headers[REPLICA] != reply.headers[REPLICA]

    for source in ("wide", "long", "prefix"):
        wait_until(partial(crosses, source))
    assert_parity(fleet, llama_zoo, every_model(llama_zoo))


def test_a_replace_a_rollback_and_a_remove_reach_both(fleet, llama_zoo, folders):
    def wait_for(header, source):
        wait_until(
            lambda: (
                {r.headers["X-Adapter-Versions"] for r in at_both_replicas(fleet, "live")}
                == {header}
            )
        )
        assert all(is_right(llama_zoo, source, r) for r in at_both_replicas(fleet, "live"))

    fleet.add("live", folders["qv"])
    wait_for("live@1", "qv")
    fleet.add("live", folders["twin-a"])
    wait_for("live@2", "twin-a")
    cli = run_cli("rollback", "live", "--url", fleet.url, "--admin-key", ADMIN_KEY)
    assert cli.returncode == 0, cli.stderr
    wait_for("live@1", "qv")
    fleet.http.delete("/v1/adapters/live").raise_for_status()
    wait_until(lambda: {r.status_code for r in at_both_replicas(fleet, "live")} == {404})


def test_requests_stay_where_their_adapter_is_warm(fleet, folders):
    homes = {}
    for name in "abcd":
        fleet.add(name, folders["short"])
        homes[name] = ask(fleet, name).headers[REPLICA]
    # Ray's routers hear of it a moment later.
    fleet.complete("base", PROMPT, max_tokens=300)
    for name in "dbcaacdbbadc" * 2:
        assert ask(fleet, name).headers[REPLICA] == homes[name]


def test_streams_limits_keys_and_bucket_sources_pass_the_ingress(fleet, llama_zoo, folders, s3):
    with fleet.stream("wide+long", PROMPT) as reply:
        choice = read_choice(reply.iter_lines())
    assert gap_to_peft(llama_zoo, "wide+long", PROMPT, choice) <= TOLERANCES["float32"]

    # Its first token comes before its last is made, and leaving aborts it.
    before = fleet.metric("vllm:generation_tokens_total")
    with fleet.stream("wide", PROMPT, max_tokens=480, n=16, temperature=1) as reply:
        assert next(reply.iter_lines()).startswith("data: {")
    wait_until(lambda: fleet.metric("vllm:num_requests_running") == 0)
    assert fleet.metric("vllm:generation_tokens_total") - before < 480 * 16

    assert httpx.get(f"{fleet.url}/v1/adapters", trust_env=False).status_code == 401
    assert "--max-request-mib" in fleet.refusal("/v1/completions", 413, prompt="a" * 2**20)
    assert "did you mean 'wide'" in fleet.refusal("/v1/completions", 404, model="wid", prompt="a")

    s3.files.put(str(folders["patterned"]), f"{ROOT_URL}/a", recursive=True)
    for source, status in (("/a", 200), ("-other/a", 403), ("/../runs/a", 400), ("/none", 400)):
        reply = fleet.http.put("/v1/adapters/fetched", json={"source": ROOT_URL + source})
        assert reply.status_code == status, reply.text
    assert is_right(llama_zoo, "patterned", ask(fleet, "fetched"))


def test_the_console_releases_from_a_bucket(fleet, folders, s3):
    s3.files.put(str(folders["qv"]), f"{ROOT_URL}/clicked", recursive=True)
    with chromium() as browser, console(browser, fleet.url, ADMIN_KEY) as page:
        add_source(page, "clicked", f"{ROOT_URL}/clicked")
        drop(page, folders["wide"])
        expect(page.locator("#chosen")).to_contain_text("adapter_config.json")
        page.get_by_label("Name", exact=True).fill("clicked")
        page.get_by_label("Stage it").check()
        expect(page.locator("#replaces")).to_contain_text("adds a version")
        button(page, "Add").click()
        open_adapter(page, "clicked")
        expect(version(page, 1)).to_contain_text(f"from {ROOT_URL}/clicked")
        button(page, "Promote version 2").click()
        expect(version(page, 2)).to_contain_text("current")
        with page.expect_download() as download:
            button(page, "Export version 1").click()
        assert ZipFile(download.value.path()).testzip() is None
        expect(try_in_playground(page, "clicked@2").locator(".timings")).to_contain_text(
            "clicked@2"
        )


def test_keys_splits_and_usage_hold_on_both_replicas(fleet, folders):
    admin = Client(fleet.url, ADMIN_KEY)
    key = admin.create_key("acme", "acme/", "manage").key
    tenant, headers = Client(fleet.url, key), {"Authorization": f"Bearer {key}"}
    for source in ("qv", "wide"):
        tenant.add_adapter("acme/ab", folders[source])
    tenant.update_adapter("acme/ab", traffic={1: 50, 2: 50})
    time.sleep(2)
    replies = []

    def as_user(number):
        body = {"model": "acme/ab", "prompt": PROMPT, "max_tokens": 40, "user": f"u{number % 4}"}
        return body["user"], fleet.http.post("/v1/completions", json=body, headers=headers)

    def until_each_user_has_met_both():
        with ThreadPoolExecutor(12) as pool:
            replies.extend(pool.map(as_user, range(len(replies), len(replies) + 13)))
        return len({(user, reply.headers[REPLICA]) for user, reply in replies}) == 8

    wait_until(until_each_user_has_met_both)
    assert len({(user, reply.headers["X-Adapter-Versions"]) for user, reply in replies}) == 4
    made = sum(reply.json()["usage"]["completion_tokens"] for _, reply in replies)
    expected = [(len(replies), made)]
    wait_until(lambda: [(r.requests, r.completion_tokens) for r in tenant.list_usage()] == expected)

    assert httpx.get(f"{fleet.url}/metrics", trust_env=False).status_code == 401
    assert fleet.http.get("/metrics", headers=headers).status_code == 403
    admin.revoke_key("acme")
    time.sleep(2)
    refusals = until_both_have_replied(lambda: fleet.http.get("/v1/models", headers=headers))
    assert {reply.status_code for reply in refusals} == {401}


def test_a_tenant_does_not_wait_behind_the_flood_of_another(fleet, folders):
    admin, headers = Client(fleet.url, ADMIN_KEY), {}
    for name in ("loud", "calm"):
        key = admin.create_key(name, f"{name}/", "manage").key
        headers[name] = {"Authorization": f"Bearer {key}"}
        admin.add_adapter(f"{name}/own", folders["qv"])
    time.sleep(2)

    async def ask_beside_the_flood():
        limits, url = httpx.Limits(max_connections=None), f"{fleet.url}/v1/completions"
        async with httpx.AsyncClient(timeout=300, trust_env=False, limits=limits) as http:

            def send(name, **fields):
                body = {"model": f"{name}/own", "prompt": PROMPT, "ignore_eos": True, **fields}
                return asyncio.create_task(http.post(url, json=body, headers=headers[name]))

            flood = [send("loud", max_tokens=480, n=4) for _ in range(200)]
            await asyncio.sleep(3)
            reply = await send("calm", max_tokens=1)
            ended = sum(request.done() for request in flood)
            for request in flood:
                request.cancel()
            return reply.status_code, ended

    status, ended = asyncio.run(ask_beside_the_flood())
    assert status == 200
    assert ended < 10
    wait_until(lambda: fleet.metric("vllm:num_requests_running") == 0)


@pytest.mark.parametrize(
    ("service", "trouble"), [("postgres", "stopped"), ("postgres", "frozen"), ("s3", "frozen")]
)
def test_loaded_adapters_serve_through_an_outage(fleet, llama_zoo, service, trouble, request):
    loaded, cold = ["qv", "long", "wide+prefix", "base"], f"{service}-{trouble}"
    for model in loaded:
        at_both_replicas(fleet, model)
    own = Zoo(llama_zoo.model, llama_zoo.folder)
    own.add_lora(cold)
    added_at = fleet.upload(cold, own.loras[cold]).headers[REPLICA]
    until_both_have_replied(lambda: fleet.http.get(f"/v1/adapters/{cold}"))

    with load(fleet, loaded) as running:
        with getattr(request.getfixturevalue(service), trouble)():
            if service == "postgres":
                assert ask(fleet, "unknown").status_code == 503
                assert fleet.http.delete("/v1/adapters/qv").status_code == 503
            # The replica that took the upload still has the files.
            for reply in at_both_replicas(fleet, cold):
                if reply.headers[REPLICA] != added_at:
                    assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
                    assert "only loaded adapters serve" in reply.text
            running.wait_for(2 * CLIENTS)
        running.wait_for(CLIENTS)
    assert running.failures(llama_zoo) == []
    wait_until(lambda: all(reply.is_success for reply in at_both_replicas(fleet, cold)))
    assert is_right(own, cold, ask(fleet, cold))
    assert ask(fleet, "unknown").status_code == 404


def test_a_killed_replica_fails_only_its_own_requests_and_comes_back(fleet, llama_zoo):
    models, before = every_model(llama_zoo), fleet.replicas()
    process, other = fleet.replica_processes()
    engine = process.children(recursive=True)
    with load(fleet, models) as running:
        running.wait_for(len(models))
        process.kill()
        running.wait_for(2 * len(models))
    failures = running.failures(llama_zoo)
    # It may have held one request of each client.
    assert len(failures) <= CLIENTS
    assert all(reply.status_code == 503 and "send it again" in reply.text for reply in failures)

    # The other loses only its engine, which Ray must notice by itself.
    for child in other.children(recursive=True):
        child.kill()
    wait_until(lambda: len(fleet.replicas() - before) == 2, 300)
    # Or they would keep the device's memory from their successors.
    assert still_running([*engine, other]) == []
    for model in (*llama_zoo.prompts, *llama_zoo.loras):
        assert all(is_right(llama_zoo, model, reply) for reply in at_both_replicas(fleet, model))
