"""Pausing and sleeping without vLLM's dev mode."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.sampler.conftest import HF_TOKEN
from tests.support.browser import chromium, console
from tests.support.loads import PROMPT, is_right, load, unload
from tests.support.parity import TOLERANCES, gap_to_peft
from tests.support.server import wait_until


def state(server, name):
    return server.metric(f'adapter_server_engine_state{{state="{name}"}}')


def test_these_are_admin_routes_and_show_no_secret(server, llama_zoo):
    info = server.http.get("/server_info?config_format=json").json()["vllm_config"]
    assert (info["lora_config"]["max_loras"], info["model_config"]["dtype"]) == (6, "torch.float32")
    assert HF_TOKEN not in server.http.get("/server_info").text
    for method, path in (("POST", "/pause"), ("POST", "/sleep"), ("GET", "/server_info")):
        assert (
            server.http.request(method, path, headers={"Origin": "http://a.test"}).status_code
            == 403
        )
    assert server.http.post("/collective_rpc", json={}).status_code == 404


def test_a_pause_that_nobody_ends_ends_by_itself(server, llama_zoo):
    server.post("/pause?mode=keep&clear_cache=false")
    assert (state(server, "paused"), server.http.get("/is_paused").json()) == (
        1,
        {"is_paused": True},
    )
    assert is_right(llama_zoo, "base", server.complete("base", PROMPT))
    assert state(server, "running") == 1 and "Nobody ended the pause" in server.log


@pytest.mark.parametrize("stop", ["/pause?mode=keep", "/sleep?mode=keep"])
def test_running_requests_go_on_rightly_after_their_cache_was_cleared(server, llama_zoo, stop):
    folders, model = llama_zoo.prompts | llama_zoo.loras, "qv+prefix"
    for name in model.split("+"):
        load(server, name, folders[name]).raise_for_status()

    def is_stopped_midway():
        before = server.metric(made := "vllm:generation_tokens_total")
        with ThreadPoolExecutor() as pool:
            running = pool.submit(server.complete, model, PROMPT, max_tokens=390)
            wait_until(lambda: server.metric(made) > before)
            server.post(stop)
            was_running = not running.done()
            server.post("/resume" if "pause" in stop else "/wake_up")
        choice = running.result()["choices"][0]
        assert gap_to_peft(llama_zoo, model, PROMPT, choice) <= TOLERANCES["float32"]
        return was_running

    wait_until(is_stopped_midway)
    for name in model.split("+"):
        unload(server, name).raise_for_status()


def test_a_sleeping_engine_takes_a_push_and_wakes_only_when_told(server, llama_zoo):
    assert "would be wrong" in server.refusal("/sleep?level=2", 400)
    server.post("/sleep")
    try:
        load(server, "meanwhile", llama_zoo.loras["wide"]).raise_for_status()
        assert (server.http.post("/resume").status_code, state(server, "asleep")) == (409, 1)
    finally:
        assert server.post("/wake_up")["status"] == "awake"
    assert is_right(llama_zoo, "wide", server.complete("meanwhile", PROMPT))
    unload(server, "meanwhile").raise_for_status()


def test_a_wake_up_does_not_overtake_a_sleep_that_waits(server):
    with ThreadPoolExecutor() as pool, server.stream("base", PROMPT, max_tokens=400) as reply:
        next(lines := reply.iter_lines())
        sleeping = pool.submit(server.post, "/sleep?mode=wait")
        wait_until(lambda: state(server, "asleep"))
        server.post("/wake_up")
        assert sleeping.result() and "data: [DONE]" in list(lines)
    assert server.http.get("/is_sleeping").json() == {"is_sleeping": False}


@pytest.mark.slow
def test_the_console_shows_a_pause(server):
    with chromium() as browser, console(browser, server.url) as page:
        expect(page.locator("#base-model")).to_have_text("base")
        with server.paused():
            expect(page.locator("#engine")).to_contain_text("paused")
        expect(page.locator("#engine")).to_be_hidden()
