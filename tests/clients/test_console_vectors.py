"""Embedders and rerankers in the console, against the numbers of sentence-transformers."""

import json
import os
import subprocess

import pytest
import torch
from playwright.sync_api import expect
from torch.nn.functional import cosine_similarity

from adapter_server import Client
from tests.clients.conftest import ADMIN_KEY, API_KEY
from tests.clients.test_console import MARKUP
from tests.support.browser import (
    add_column,
    button,
    console,
    drop,
    open_adapter,
    rank_in_playground,
    row,
    version,
)
from tests.support.embedders import PROMPTS, Embedders
from tests.support.pooled import vectors_of
from tests.support.server import run_cli

pytestmark = pytest.mark.slow
QUERY = "Where do otters sleep?"
TEXTS = ["They sleep in the water.", MARKUP, "Bread needs yeast", "é, 12 and ü"]
# Half of the last digit that is shown, and the error of float32.
SHOWN = 5e-4 + 1e-5


@pytest.fixture(scope="module")
def saved(llama_zoo, tmp_path_factory):
    saved = Embedders(llama_zoo.model, tmp_path_factory.mktemp("embedders"))
    saved.add("finder", "mean", dense=24, prompts=PROMPTS | {"title": "Title: "})
    saved.add("raw", normalize=False)
    saved.add_reranker("by-tokens")
    saved.add_reranker("by-head", by_tokens=False)
    return saved


@pytest.fixture
def admin(server):
    client = Client(server.url, ADMIN_KEY)
    yield client
    for adapter in client.list_adapters(search="vectors/"):
        client.remove_adapter(adapter.name)


def add_dropped(page, folder, name):
    drop(page, folder)
    expect(page.locator("#chosen")).to_contain_text("adapter_config.json")
    page.get_by_label("Name", exact=True).fill(name)
    button(page, "Add").click()


def assert_ranked(column, scores):
    order = scores.argsort(descending=True).tolist()
    expect(column.locator(".ranking span")).to_have_text([TEXTS[at] for at in order])
    shown = map(float, column.locator(".ranking strong").all_text_contents())
    assert list(shown) == pytest.approx(scores[order].tolist(), abs=SHOWN)


def cosines(saved, name, query_prompt="query"):
    query = saved.vectors(name, [QUERY], prompt_name=query_prompt)
    return cosine_similarity(query, saved.vectors(name, TEXTS, prompt_name="document"))


def test_every_client_uploads_the_modules(page, server, saved, admin):
    folder = saved.folders["finder"]
    add_dropped(page, folder, "vectors/dropped")
    expect(page.locator("#notice")).to_have_text("vectors/dropped is now at version 1.")
    page.get_by_role("link", name="Adapters").click()
    button(page, "Add adapter").click()
    page.locator("#folder").set_input_files(folder)
    expect(page.locator("#chosen")).to_contain_text("2_Dense/model.safetensors")
    page.get_by_label("Name", exact=True).fill("vectors/chosen")
    button(page, "Add").click()
    expect(page.locator("#notice")).to_have_text("vectors/chosen is now at version 1.")
    admin.add_adapter("vectors/client", folder)
    admin.add_adapter("vectors/live", saved.reference("finder"))
    ran = run_cli("add", "vectors/command", folder, "--url", server.url, "--key", ADMIN_KEY)
    assert ran.returncode == 0, ran.stderr

    expected = saved.vectors("finder", TEXTS, prompt_name="title")
    for way in ("dropped", "chosen", "client", "live", "command"):
        served = vectors_of(server, f"vectors/{way}", TEXTS, prompt_name="title")
        torch.testing.assert_close(served, expected)


def test_an_adapter_below_its_modules_is_not_sent_without_them(page, llama_zoo, tmp_path):
    folder = Embedders(llama_zoo.model, tmp_path).add("nested")
    (folder / "named").mkdir()
    for file in list(folder.glob("adapter_*")):
        file.rename(folder / "named" / file.name)
    drop(page, folder)
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("beside modules.json")


def test_a_bare_folder_takes_its_options(page, server, saved, admin):
    add_dropped(page, saved.add_bare("bare"), "vectors/bare")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("pooling=lasttoken")
    page.get_by_label("Pooling").select_option("Mean")
    page.get_by_label("Normalize").select_option("No")
    button(page, "Add").click()
    expect(page.locator("#notice")).to_have_text("vectors/bare is now at version 1.")
    expected = saved.hidden_states("bare", [5, 6, 7]).mean(0)
    torch.testing.assert_close(vectors_of(server, "vectors/bare", [[5, 6, 7]])[0], expected)


def test_an_embedder_is_described_and_offers_no_split(page, saved, admin):
    for name in ("raw", "finder"):
        admin.add_adapter("vectors/shown", saved.folders[name])
    page.get_by_label("Search names").fill("vectors/")
    expect(row(page, "vectors/shown")).to_contain_text("Embedder (mean, 24)")
    open_adapter(page, "vectors/shown")
    facts = "mean pooling · 24 dimensions · saved prompts: document, query, title"
    expect(page.locator("#facts")).to_contain_text(facts)
    expect(page.locator("#release")).to_contain_text("never split")
    expect(page.get_by_label("Share of version")).to_have_count(0)
    expect(button(page, "Apply shares")).to_have_count(0)
    button(page, "Roll back to version 1").click()
    expect(version(page, 1)).to_contain_text("current")
    expect(page.locator("#facts")).to_contain_text("lasttoken pooling")
    drop(page, saved.folders["finder"])
    expect(page.locator("#chosen")).to_contain_text("modules.json")
    page.get_by_label("Name", exact=True).fill("vectors/shown")
    page.keyboard.press("Tab")
    expect(page.locator("#replaces")).to_contain_text("build a new index first")


def test_the_playground_shows_cosines_with_the_chosen_prompts(page, saved, admin):
    for name in ("finder", "raw"):
        admin.add_adapter(f"vectors/{name}", saved.folders[name])
    add_column(page, "vectors/finder")
    add_column(page, "vectors/raw")
    column = rank_in_playground(page, "vectors/finder", QUERY, TEXTS)
    assert_ranked(column, cosines(saved, "finder"))
    assert_ranked(page.get_by_role("article", name="vectors/raw"), cosines(saved, "raw"))
    for fact in ("24 dimensions", "vectors/finder@1"):
        expect(column.locator(".timings")).to_contain_text(fact)
    base = page.get_by_role("article", name="base", exact=True)
    expect(base.locator(".timings")).to_contain_text("base")
    expect(base.get_by_role("alert")).to_have_count(0)
    assert page.locator("img").count() == 0

    column.get_by_label("Saved prompt of the query").select_option("title")
    button(page, "Run").click()
    titled = cosines(saved, "finder", "title")
    assert (titled - cosines(saved, "finder")).abs().max() > 10 * SHOWN
    assert_ranked(column, titled)
    button(column, "Copy curl").click()
    expect(column).to_contain_text("Copied")
    line = page.evaluate("navigator.clipboard.readText()")
    env = {"PATH": os.environ["PATH"], "ADAPTER_SERVER_ADMIN_KEY": ADMIN_KEY}
    data = json.loads(subprocess.check_output(["sh", "-c", line], env=env))["data"]
    expected = saved.vectors("finder", TEXTS, prompt_name="document")
    torch.testing.assert_close(torch.tensor([each["embedding"] for each in data]), expected)


def test_an_inference_key_gets_the_usual_prompts(browser, server, saved, admin):
    admin.add_adapter("vectors/usual", saved.folders["finder"])
    with console(browser, server.url, API_KEY) as page:
        add_column(page, "vectors/usual")
        column = rank_in_playground(page, "vectors/usual", QUERY, TEXTS)
        assert_ranked(column, cosines(saved, "finder"))
        expect(column.locator(".timings")).to_contain_text("24 dimensions · vectors/usual@1")
        expect(column.get_by_label("Saved prompt of the query")).to_have_value("query")


def test_a_promotion_during_a_run_mixes_no_versions(page, llama_zoo, saved, admin, tmp_path):
    later = Embedders(llama_zoo.model, tmp_path).add("later", normalize=False)
    admin.add_adapter("vectors/moving", saved.folders["raw"])

    def promote_after(route):
        reply = route.fetch()
        admin.add_adapter("vectors/moving", later)
        route.fulfill(response=reply)

    page.route("**/v1/embeddings", promote_after, times=1)
    add_column(page, "vectors/moving")
    column = rank_in_playground(page, "vectors/moving", QUERY, TEXTS)
    assert_ranked(column, cosines(saved, "raw"))
    expect(column.locator(".timings")).to_contain_text("vectors/moving@1")
    assert admin.get_adapter("vectors/moving").version == 2


def test_the_playground_ranks_with_rerankers(page, saved, admin):
    add_dropped(page, saved.folders["by-tokens"], "vectors/by-tokens")
    expect(page.locator("#notice")).to_contain_text("is now at version 1.")
    admin.add_adapter("vectors/by-head", saved.reference("by-head"))
    for model in ("vectors/by-tokens", "vectors/by-head", "qv"):
        add_column(page, model)
    page.get_by_label("Route").select_option("Rank texts")
    generator = rank_in_playground(page, "qv", QUERY, TEXTS)
    for name in ("by-tokens", "by-head"):
        column = page.get_by_role("article", name=f"vectors/{name}")
        assert_ranked(column, saved.scores(name, [(QUERY, text) for text in TEXTS]))
        expect(column.locator(".timings")).to_contain_text(f"vectors/{name}@1")
    expect(generator.get_by_role("alert")).to_contain_text("qv")
    assert page.locator("img").count() == 0

    page.get_by_label("Route").select_option("Completion")
    page.get_by_label("New tokens").fill("2")
    button(page, "Run").click()
    expect(generator.locator(".timings")).to_contain_text("first token")
