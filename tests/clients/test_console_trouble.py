"""The console when servers stop, replies are slow, and adapters change under it."""

import io
import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from zipfile import ZipFile

import pytest
from playwright.sync_api import expect

from tests.clients.conftest import ADMIN_KEY, API_KEY
from tests.clients.test_console import add_to_chats
from tests.support.browser import (
    button,
    console,
    drop,
    open_adapter,
    picture,
    row,
    try_in_playground,
    version,
)
from tests.support.proxy import Proxy
from tests.support.server import wait_until

pytestmark = pytest.mark.slow
NO_ANSWER = "the server does not answer"


def test_behind_a_prefix_an_outage_shows_on_every_page_until_it_ends(browser, server):
    with Proxy(server.http.base_url.port) as proxy, console(browser, proxy.url, ADMIN_KEY) as page:
        expect(try_in_playground(page, "qv").locator(".timings")).to_contain_text("qv@1")
        with server.paused():
            with page.expect_response("**/chat/completions"):
                button(page, "Run").click()
            proxy.cut()
            expect(page.get_by_role("article").first.get_by_role("alert")).to_contain_text(
                NO_ANSWER
            )
        for name in ("Adapters", "Usage", "Playground"):
            page.get_by_role("link", name=name).click()
            page.wait_for_timeout(600)
            expect(page.locator("#trouble")).to_be_in_viewport()
        picture(page, "-down")
        proxy.is_down = False
        expect(page.locator("#trouble")).to_be_hidden()
        open_adapter(page, "qv")


def test_a_frozen_server_shows_within_seconds(page, server):
    page.mouse.wheel(0, 5000)
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#trouble")).to_contain_text(NO_ANSWER, timeout=10_000)
        expect(page.locator("#trouble")).to_be_in_viewport()
        expect(page.locator("main")).not_to_have_css("opacity", "1")
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(page.locator("#trouble")).to_be_hidden()


def test_a_slow_upload_shows_progress_holds_off_a_second_and_can_be_cancelled(
    page, server, llama_zoo, tmp_path
):
    session = page.context.new_cdp_session(page)
    slow = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 20_000}
    session.send("Network.enable")
    session.send("Network.emulateNetworkConditions", slow)
    drop(page, shutil.copytree(llama_zoo.loras["wide"], tmp_path / "slow"))
    expect(page.get_by_label("Name", exact=True)).to_have_value("slow")
    button(page, "Add").click()
    expect(page.locator("progress[value]")).to_be_visible()
    drop(page, llama_zoo.loras["qv"])
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("wait for it")
    picture(page, "-uploading")
    with page.expect_event("requestfailed"):
        button(page.get_by_role("dialog"), "Cancel").click()
    expect(page.locator("#notice")).to_have_text("The upload was cancelled.")
    page.wait_for_timeout(1000)
    assert server.http.get("/v1/adapters/slow").status_code == 404


def test_an_inference_key_opens_the_playground_alone(browser, server):
    with console(browser, server.url, API_KEY) as page:
        expect(page.locator("#problem")).to_contain_text("admin key")
        column = try_in_playground(page, "qv", tokens=1)
        expect(column.locator(".timings")).to_contain_text("cut off at the token limit")
        button(column, "Copy curl").click()
        expect(column).to_contain_text("takes your key from $VLLM_API_KEY")
        line = page.evaluate("navigator.clipboard.readText()")
    env = {"PATH": os.environ["PATH"], "VLLM_API_KEY": API_KEY}
    assert json.loads(subprocess.check_output(["sh", "-c", line], env=env))["model"] == "qv"


def test_an_adapters_page_follows_it_and_never_turns_into_another(page, server, llama_zoo):
    server.add("moving", llama_zoo.loras["qv"])
    open_adapter(page, "moving")
    server.add("moving", llama_zoo.loras["wide"])
    expect(version(page, 2)).to_contain_text("current")

    held = []
    page.route("**/v1/adapters/moving", lambda route: held.append(route))
    wait_until(lambda: page.wait_for_timeout(50) or held)
    server.http.patch("/v1/adapters/moving", json={"aliases": {"a": 1}}).raise_for_status()
    button(page, "Roll back to version 1").click()
    expect(page.locator("#refusal")).to_contain_text("has changed since it was read")
    open_adapter(page, "qv")
    for route in held:
        route.continue_()
    page.wait_for_timeout(500)
    expect(page.locator("#details-title")).to_have_text("qv")
    expect(page.locator("#versions article")).to_have_count(1)


def test_the_range_stays_true_when_earlier_names_go(page, server):
    page.get_by_label("Search names").fill("zoo/00")
    expect(page.locator("#count")).to_have_text("1 to 50 of 100")
    button(page, "Next").click()
    expect(page.locator("#count")).to_have_text("51 to 100 of 100")
    export = server.http.get("/v1/exports/zoo/0001")
    assert export.is_success
    server.http.delete("/v1/adapters/zoo/0002").raise_for_status()
    try:
        expect(page.locator("#count")).to_have_text("50 to 99 of 99")
    finally:
        with ZipFile(io.BytesIO(export.content)) as files:
            parts = [("files", (name, files.read(name))) for name in files.namelist()]
        server.http.put("/v1/adapters/zoo/0002", files=parts).raise_for_status()


def test_dismissing_a_column_stops_its_request(page, server):
    add_to_chats(page, ignore_eos=True)
    with server.paused():
        with page.expect_response(lambda reply: '"qv"' in (reply.request.post_data or "")):
            column = try_in_playground(page, "qv", tokens=400)
        assert server.show("qv")["use"]["active"] == 1
        button(column, "Dismiss").click()
        wait_until(lambda: server.show("qv")["use"]["active"] == 0)
        button(page, "Stop").click()


def test_it_says_what_an_add_replaces_and_when_nothing_changed(page, server, llama_zoo, tmp_path):
    server.add("checkpoint-1", llama_zoo.loras["qv"])
    drop(page, shutil.copytree(llama_zoo.loras["qv"], tmp_path / "checkpoint-1"))
    expect(page.locator("#replaces")).to_contain_text("replaces its version 1")
    picture(page, "-warning")
    button(page, "Replace").click()
    expect(page.locator("#notice")).to_have_text(
        "checkpoint-1 already has these weights, as version 1."
    )
    expect(page.locator("#notice")).to_be_hidden()


def test_an_add_brings_an_unloaded_name_back(page, server, llama_zoo, tmp_path):
    server.add("unloaded", llama_zoo.loras["qv"])
    server.http.post("/v1/unload_lora_adapter", json={"lora_name": "unloaded"}).raise_for_status()
    drop(page, shutil.copytree(llama_zoo.loras["wide"], tmp_path / "unloaded"))
    expect(page.locator("#replaces")).to_contain_text("unloaded exists")
    button(page, "Add").click()
    expect(page.locator("#notice")).to_have_text("unloaded is now at version 2.")
    server.http.delete("/v1/adapters/unloaded").raise_for_status()


def test_a_narrow_window_keeps_buttons_and_refusals_in_view(page, server, llama_zoo):
    page.set_viewport_size({"width": 375, "height": 667})
    picture(page, "-table")
    for name in ("qv", "wide", "patterned"):
        server.add("narrow", llama_zoo.loras[name])
    open_adapter(page, "narrow")
    box = button(page, "Roll back to version 1").bounding_box()
    assert box["x"] + box["width"] < 375 >= page.evaluate("document.documentElement.scrollWidth")
    page.get_by_label("Share of version 1").fill("30")
    button(page, "Apply shares").click()
    expect(page.locator("#refusal")).to_contain_text("add up to 130")
    expect(page.locator("#refusal")).to_be_in_viewport()


def test_waiting_requests_do_not_count_as_running(page, server):
    names = ["qv", "wide", "patterned", "ends", "table"]
    page.get_by_label("Search names").fill("table")
    with ThreadPoolExecutor(len(names)) as pool, server.paused():
        for name in names:
            pool.submit(server.complete, name, [5, 6])
            wait_until(lambda name=name: server.show(name)["use"]["active"] == 1)
        cells = row(page, "table").get_by_role("cell")
        expect(cells.nth(7)).to_have_text("1")
        expect(cells.nth(6)).to_have_text("")
        expect(page.get_by_label("Legend")).to_have_text("runningidlefree")
