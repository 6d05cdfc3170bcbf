"""The console's evidence, playground, keys and usage say what is true."""

import csv
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from functools import partial

import pytest
from playwright.sync_api import Error, expect

from tests.clients.test_console import add_to_chats
from tests.judging.conftest import ADMIN_KEY, LESSONS, traffic
from tests.support.browser import (
    add_column,
    button,
    open_adapter,
    picture,
    press,
    row,
    second_tab,
    try_in_playground,
    version,
)
from tests.support.classifiers import Classifiers
from tests.support.saved import lora
from tests.support.server import wait_until

pytestmark = pytest.mark.slow
IN_ANOTHER_TAB = "waiting until an answer in another tab"


def test_a_comparison_and_a_rollout_are_shown_and_the_rollout_is_stopped(
    page, server, cli, client, versions, data, good, llama_zoo
):
    name = versions(llama_zoo.loras["qv"], good)
    cli("compare", name, f"{name}@2", "--data", data(LESSONS, "<b>.jsonl"))
    client.start_rollout(name, 2, steps=[40, 70, 100], max_latency_increase=100)
    page.set_viewport_size({"width": 1280, "height": 1800})
    open_adapter(page, name)
    compared = page.get_by_role("group", name="Comparison of version 2")
    expect(compared).to_contain_text(f"Version 2 is better than {name}@112 rows of <b>.jsonl")
    expect(compared.get_by_role("row", name="Exact match")).to_contain_text("0.0%100.0%")
    with traffic(server, name):
        wait_until(lambda: client.get_adapter(name).versions[1].figures.requests > 10)
    counts = [str(each.figures.requests) for each in client.get_adapter(name).versions]
    expect(page.locator("#figures tbody tr").first.get_by_role("cell")).to_have_text(
        ["Requests", *counts]
    )
    expect(page.locator("#figures")).to_contain_text("waits for the end of the hold")
    expect(page.get_by_role("img", name="First token. Version 1 is last at")).to_be_visible()
    picture(page, "-running")

    # It stops the rollout even if that has moved on since the page was drawn.
    page.get_by_label("Alias", exact=True).fill("typed")
    client.start_rollout(name, 2, steps=[70, 100])
    expect(page.locator("#changed")).to_be_visible()
    press(page, "Stop rollout")
    expect(page.locator("#rollout")).to_contain_text("back to version 1: admin has stopped it")
    expect(version(page, 1)).to_contain_text("100% of the traffic")
    expect(page.get_by_label("Alias", exact=True)).to_have_value("typed")
    assert page.evaluate("document.activeElement.tagName") != "BODY"


def test_the_playground_rates_an_answer_and_classifies_the_text_as_typed(
    page, server, client, versions, llama_zoo, tmp_path
):
    bot, guard = (
        versions(llama_zoo.loras["qv"]),
        versions(Classifiers(llama_zoo.model, tmp_path).add("c", lora())),
    )
    add_column(page, guard)
    column, classified = try_in_playground(page, bot), page.get_by_role("article", name=guard)
    button(column, "Bad answer").click()
    expect(column).to_contain_text(f"A score of 0 counts for {bot}@1.")
    expect(button(column, "Good answer")).to_be_disabled()
    assert client.get_adapter(bot).versions[0].feedback.model_dump() == {"count": 1, "mean": 0}
    for given in ({"input": "Hello"}, {"messages": [{"role": "user", "content": "Hello"}]}):
        best = max(server.post("/classify", model=guard, **given)["data"][0]["probs"])
        expect(classified.locator(".answer")).to_contain_text(f"{best:.3f}")
        classified.get_by_label("Classify it as a chat").check()
        button(page, "Run").click()


@pytest.fixture
def names(versions, llama_zoo):
    return [versions(llama_zoo.prompts[each]) for each in ("twin-a", "twin-b", "short")]


@pytest.fixture
def tabs(page, names):
    """Two, each ready to ask the base model and three adapters."""
    tabs = [page, second_tab(page, ADMIN_KEY)]
    for tab in tabs:
        for name in names:
            add_column(tab, name)
        tab.get_by_label("Prompt", exact=True).fill("Hello")
        tab.get_by_label("New tokens").fill("400")
        add_to_chats(tab, ignore_eos=True)
    return tabs


def run_in_both(server, tabs):
    """On a paused server. Gives the second tab's columns that wait."""

    def have_started(tab, number):
        # Playwright passes a routed request on only while the test waits in one of its calls.
        tab.wait_for_timeout(50)
        return server.metric("vllm:num_requests_waiting") == number

    for tab, started in zip(tabs, (4, 5), strict=True):
        button(tab, "Run").click()
        wait_until(partial(have_started, tab, started))
    expect(waiting := tabs[1].get_by_text(IN_ANOTHER_TAB)).to_have_count(3)
    return waiting


def test_answers_in_two_tabs_cause_no_outage_and_a_pause_that_cuts_one_shows(
    page, tabs, server, names
):
    with server.paused():
        waiting = run_in_both(server, tabs)
        # A tab that is slow to reply still has its connections.
        page.evaluate("() => { for (const end = Date.now() + 1000; Date.now() < end; ); }")
        for _ in range(12):
            page.wait_for_timeout(500)
            assert page.locator("#trouble").text_content() == ""
        expect(waiting).to_have_count(3)
        button(tabs[1], "Stop").click()
        server.post("/pause?mode=abort&clear_cache=false")
        expect(page.get_by_role("article", name=names[0]).get_by_role("alert")).to_contain_text(
            "not complete"
        )


@pytest.mark.parametrize("end", ["closes", "crashes"])
def test_a_tab_that_ends_leaves_its_connections_to_the_others(tabs, server, end):
    with server.paused():
        waiting = run_in_both(server, tabs[::-1])
        if end == "closes":
            tabs[1].close()
        else:
            with pytest.raises(Error):
                tabs[1].goto("chrome://crash")
        expect(waiting).to_have_count(0)
        button(tabs[0], "Stop").click()


def test_a_new_secret_is_named_copied_and_gone(page, client):
    page.set_viewport_size({"width": 360, "height": 640})
    page.get_by_role("link", name="Keys").click()
    page.get_by_label("Key name").fill("with space")
    page.get_by_label("Prefix").fill("shop/")
    page.keyboard.press("Enter")
    expect(page.locator("#new-key .complaint")).to_contain_text("start with a letter or digit")
    expect(page.get_by_label("Key name")).to_have_value("with space")
    page.get_by_label("Key name").fill("a-key-with-a-rather-long-name")
    page.keyboard.press("Enter")
    secret = page.get_by_role("group", name="The secret of the key a-key-with")
    expect(button(secret, "Copy")).to_be_focused()
    page.keyboard.press("Enter")
    expect(secret).to_contain_text("Copied")
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied == secret.locator("code").text_content() != ""
    page.get_by_label("Key name").fill("next")
    assert copied not in page.content()

    line = page.locator("#keys tr").filter(has_text="a-key-with")
    button(line, "Revoke").focus()
    page.keyboard.press("Enter")
    for part in (line.get_by_role("cell").first, *line.get_by_role("button").all()):
        expect(part).to_be_in_viewport(ratio=1)
    picture(page, "-revoking")
    page.keyboard.press("Enter")
    expect(line).to_contain_text("revoked")
    expect(page.locator("#key-history p").first).to_contain_text("revoked a-key-with")
    assert page.evaluate("document.activeElement.tagName") != "BODY"
    main, notice = (page.locator(part).bounding_box() for part in ("main", "#notice"))
    assert notice["y"] >= main["y"] + main["height"]


def test_usage_by_tenant_in_pages_and_as_csv(page, store):
    today, models = (
        datetime.now(UTC).date(),
        ["=1+1", "007", 'a,"b"', *(f"m{n}" for n in range(1200))],
    )
    with closing(sqlite3.connect(store / "catalog.sqlite", timeout=30)) as db, db:
        rows = [(str(today), model) for model in models]
        db.executemany("INSERT INTO usage VALUES (?, 'k', 'big/', ?, 'w', 1, 2, 3)", rows)
    page.get_by_role("link", name="Usage").click()
    expect(page.locator("#subtotals tr").filter(has_text="big/")).to_have_text(
        "big/1,2032,4063,609"
    )
    page.get_by_label("Tenant", exact=False).first.select_option("big/")
    expect(page.locator("#usage-total")).to_contain_text("1,203 requests")
    press(page, "Next")
    expect(page.locator("#usage-count")).to_have_text("Rows 201 to 400")
    with page.expect_download() as download:
        press(page, "Download CSV")
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        saved = list(csv.DictReader(file))
    assert {each["model"] for each in saved} == {"'=1+1", "'007", *models[2:]}
    assert {each["tenant"] for each in saved} == {"big/"}

    page.get_by_label("From (UTC)").fill("20261-01-01")
    expect(page.locator("#usage-page .complaint")).to_contain_text("four digits")
    expect(page.locator("#usage tr")).to_have_count(0)
    page.get_by_label("From (UTC)").fill("2026-01-01")
    expect(page.locator("#usage tr")).to_have_count(200)


def test_rows_that_cannot_be_refreshed_say_so_and_a_phone_shows_traffic(
    page, server, versions, llama_zoo
):
    name = versions(llama_zoo.prompts["short"])
    server.complete(name, "a")
    page.set_viewport_size({"width": 360, "height": 640})
    requests = row(page, name).locator("td").nth(4)
    expect(requests).to_have_text("1")
    expect(requests).to_be_in_viewport(ratio=1)
    page.route("**/v1/adapters?*", lambda route: route.fulfill(status=502, body="Bad Gateway"))
    expect(page.locator("#problem")).to_contain_text("could not be refreshed")
    expect(page.locator("#adapters-page")).not_to_have_css("opacity", "1")
    picture(page, "-stale")
    page.unroute("**/v1/adapters?*")
    expect(page.locator("#problem")).to_be_hidden()
    expect(page.locator("#adapters-page")).to_have_css("opacity", "1")
