"""What a restart and a second replica find in the store, and how a server stops."""

import json
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from adapter_commons.store.folder import open_store
from adapter_server.tenants.ledger import WRITE_SECONDS
from tests.support import large_catalog
from tests.support.models import retrain
from tests.support.parity import TOLERANCES, gap_to_peft, random_tokens
from tests.support.saved import lora
from tests.support.server import (
    CAN_PAUSE,
    MODULE,
    ONE_PROCESS,
    SMALL_CACHE,
    Server,
    run_cli,
    still_running,
    wait_until,
)
from tests.support.zoo import Zoo

pytestmark = pytest.mark.slow
PROMPT = random_tokens("restart", 20)


def versions(server):
    listed = server.http.get("/v1/adapters").json()["data"]
    return {adapter["name"]: adapter["version"] for adapter in listed}


def usage(server):
    rows = server.http.get("/v1/usage").json()["data"]
    return {row["model"]: (row["requests"], row["completion_tokens"]) for row in rows}


def test_what_was_acknowledged_survives_a_kill_and_reaches_a_replica(llama_zoo, tmp_path):
    folders, env = llama_zoo.prompts | llama_zoo.loras, {"XDG_DATA_HOME": str(tmp_path)}
    # The model gets other weights between the first start and the second.
    model = str(shutil.copytree(llama_zoo.model, tmp_path / "tiny-llama"))
    base = [model, "--served-model-name", "base", "--dtype", "float32", *SMALL_CACHE]
    earlier, zoo = Zoo(llama_zoo.model, tmp_path), Zoo(model, tmp_path)
    folders["dora"] = earlier.add("dora", lora(use_dora=True))
    folders["pissa"] = earlier.add("pissa", lora(init_lora_weights="pissa"))
    zoo.prompts, zoo.loras = llama_zoo.prompts, llama_zoo.loras | earlier.loras

    def given(**sources):
        return ["--prompt-adapters", *(f"{name}={folders[s]}" for name, s in sources.items())]

    def assert_answers(server, **references):
        for model, reference in references.items():
            choice = server.complete(model, PROMPT)["choices"][0]
            assert gap_to_peft(zoo, reference, PROMPT, choice) <= TOLERANCES["float32"]

    flags = given(same="short", edited="short", dropped="short", dora="dora")
    with Server([*base, *flags, "--enable-prefix-adapters"], env | ONE_PROCESS) as first:
        first.add("same", folders["twin-a"])
        first.add("live", folders["qv"])
        first.add("live", folders["wide"])
        first.post("/v1/adapters/live/rollback")
        first.add("pissa", folders["pissa"])
        first.add("long", folders["long"])
        first.add("prefix", folders["prefix"])
        first.http.put("/v1/adapters/pair", json={"compose": ["live", "prefix"]})
        first.http.delete("/v1/adapters/prefix").raise_for_status()
        first.add("removed", folders["twin-b"])
        first.http.delete("/v1/adapters/removed").raise_for_status()
        release = {"aliases": {"next": 2}, "labels": {"eval": "0.9"}}
        first.http.patch("/v1/adapters/live", json=release).raise_for_status()
        first.complete("live@next", PROMPT)
        time.sleep(2 * WRITE_SECONDS)
        first.kill()

    (store,) = (tmp_path / "adapter-server").iterdir()
    # A start that fails hides nothing.
    cramped = [*given(same="long"), "--max-prompt-adapter-tokens", 50]
    assert run_cli("serve", *base, *cramped, "--port", 0, env=env | ONE_PROCESS).returncode == 1
    with open_store(store, model, 5) as folder:
        assert folder.catalog.changes()[1]["dropped"]

    retrain(model)
    flags = [*given(same="short", edited="p-tuned", dora="dora"), "--max-prompt-adapter-tokens", 50]
    with Server([*base, *flags], env) as second:
        unchanged = dict.fromkeys(("live", "long", "pair", "dora", "pissa"), 1)
        assert versions(second) == {"same": 2, "edited": 2, **unchanged}
        hidden = run_cli("list", "--hidden", "--json", "--url", second.url).stdout
        assert [adapter["name"] for adapter in json.loads(hidden)] == ["dropped"]
        assert usage(second) == {"live@next": (1, 6)}
        used = second.show("live")["versions"][1]["digest"]
        # It is preloaded.
        wait_until(lambda: used in second.http.get("/v1/slots").text)
        assert second.show("live")["versions"][0]["labels"] == {"eval": "0.9"}
        assert_answers(second, pair="qv+prefix", **{"live@next": "wide"})
        assert_answers(second, same="twin-a", edited="p-tuned", live="qv", **{"live@2": "wide"})
        assert_answers(second, dora="dora")
        assert "The base model has changed" in second.log
        assert "add it again" in second.refusal("/v1/completions", 400, model="pissa", prompt="a")
        assert second.add("pissa", folders["pissa"])["version"] == 2
        assert_answers(second, pissa="pissa")
        remedy = "--max-prompt-adapter-tokens 100"
        assert remedy in second.refusal("/v1/completions", 400, model="long", prompt="a")
        assert remedy in second.show("long")["error"]
        assert remedy in second.log
        assert (
            second.http.get("/v1/adapters", headers={"Origin": "http://a.test"}).status_code == 403
        )

        assert f"--store {store} to share" in run_cli("serve", *base, env=env | ONE_PROCESS).stderr
        flags = [*base, "--store", store, "--max-loras", 1]
        large_catalog.add_copies(store, "live")
        held_up = {MODULE: large_catalog.__name__, large_catalog.MAY_READ: str(tmp_path / "read")}
        with Server(flags, CAN_PAUSE | ONE_PROCESS | held_up, cold=True) as replica:
            # It fetches each name on demand, and lists them once it has read the catalog.
            assert "The catalog is large" in replica.log
            listing = (pool := ThreadPoolExecutor()).submit(versions, replica)
            assert_answers(replica, pair="qv+prefix", **{"live@next": "wide", "zz/777": "qv"})
            for unknown in ("zz/0", "dropped", "live@3"):
                replica.refusal("/v1/completions", 404, model=unknown, prompt="a")
            assert not listing.done()
            (tmp_path / "read").touch()
            pool.shutdown()
            assert {n: v for n, v in listing.result().items() if "/" not in n} == versions(second)
            assert_answers(replica, **{f"zz/{large_catalog.COPIES}": "qv"})
            assert_answers(replica, long="long")
            assert replica.add("removed", folders["patterned"])["version"] == 2
            assert_answers(second, removed="patterned")
            assert_drains(replica, zoo)
        # What ended during the drain was written on the way out.
        assert usage(second)["removed"] == (2, 6 + 480)

        for child in psutil.Process(second.process.pid).children(recursive=True):
            child.kill()
        assert second.process.wait(60) == 1
        assert "the engine died" in second.log


def assert_drains(server, zoo):
    """On SIGTERM it takes nothing new, and finishes what runs or waits for the one LoRA slot."""

    def refuses_connections():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.http.base_url.port)) != 0

    with ThreadPoolExecutor() as pool:
        server.complete("live", PROMPT)
        server.post("/pause?mode=keep&clear_cache=false")
        replies = [pool.submit(server.complete, "live", PROMPT, max_tokens=480)]
        wait_until(lambda: server.show("live")["use"]["active"])
        replies.append(pool.submit(server.complete, "removed", PROMPT, max_tokens=480))
        wait_until(lambda: server.metric("adapter_server_waiting_requests") == 1)
        server.post("/resume")
        server.process.terminate()
        wait_until(refuses_connections)
    for reference, reply in zip(("qv", "patterned"), replies, strict=True):
        choice = reply.result()["choices"][0]
        assert len(choice["token_ids"]) == 480
        assert gap_to_peft(zoo, reference, PROMPT, choice) <= TOLERANCES["float32"]
    assert server.process.wait(60) == 0


def test_requests_that_outlast_the_drain_are_told_so(llama_zoo):
    flags = [*llama_zoo.flags(), "--dtype", "float32", "--shutdown-timeout", 1, *SMALL_CACHE]
    with Server(flags, CAN_PAUSE | ONE_PROCESS, cold=True) as server, ThreadPoolExecutor() as pool:
        engine = psutil.Process(server.process.pid).children(recursive=True)
        server.post("/pause?mode=keep&clear_cache=false")
        plain = pool.submit(server.http.post, "/v1/completions", json={"prompt": PROMPT})
        with server.stream("qv+short", PROMPT) as reply:
            wait_until(lambda: server.metric("vllm:num_requests_waiting") == 2)
            server.process.terminate()
            event = json.loads(reply.read().removeprefix(b"event: error\ndata: "))
        assert (plain.result().status_code, event["error"]["code"]) == (503, 503)
        assert event["error"] == plain.result().json()["error"]
        assert server.process.wait(60) == 0
        wait_until(lambda: not still_running(engine))
