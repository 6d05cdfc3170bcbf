"""The console's everyday use, in real Chromium."""

import json
import os
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect

from tests.clients.conftest import ADMIN_KEY
from tests.support.browser import button, console, drop, enter_key, press, row, tab_to, version
from tests.support.classifiers import Classifiers
from tests.support.mlx_folders import save_as_mlx
from tests.support.saved import lora
from tests.support.server import wait_until
from tests.support.trainers import save_swift_arguments

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)>"


def add_to_chats(page, **fields):
    """Fields that the playground has no control for."""

    def add(route):
        route.continue_(post_data=json.dumps({**route.request.post_data_json, **fields}))

    page.route("**/v1/chat/completions", add)


def test_it_asks_for_the_admin_key(browser, server):
    with console(browser, server.url) as page:
        enter_key(page, "wrong")
        expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("not this server's")
        expect(page.locator("#rows tr")).to_have_count(0)
        enter_key(page, ADMIN_KEY)
        expect(page.locator("#count")).to_contain_text("1 to 50 of 10,0")
        page.reload()
        expect(page.locator("#rows tr")).to_have_count(50)


def test_search_pages_traffic_and_slots(page, server):
    page.get_by_role("button", name="Next").click()
    expect(page.locator("#count")).to_contain_text("51 to 100 of")
    page.get_by_label("Search names").fill("ZOO/987")
    expect(page.locator("#count")).to_have_text("1 to 10 of 10")
    expect(row(page, "zoo/9876")).to_contain_text("Soft prompt1disk0")

    page.get_by_label("Search names").fill("")
    page.get_by_label("Loaded only").check()
    server.complete("patterned+twin-a", [5, 6])
    expect(row(page, "patterned")).to_contain_text("LoRA1device1")
    expect(row(page, "twin-b")).to_have_count(0)
    expect(page.get_by_label("LoRA slots").locator("li")).to_have_text(["patterned@1", "", "", ""])
    expect(page.get_by_label("Soft prompt slots")).to_contain_text("twin-a@1")
    row(page, "patterned").get_by_role("link").focus()
    server.complete("patterned", [5, 6])
    expect(row(page, "patterned").get_by_role("cell").nth(5)).to_have_text(re.compile(r"\d\.\d"))
    expect(row(page, "patterned").get_by_role("link")).to_be_focused()


def test_a_dropped_or_chosen_folder_is_added(page, server, llama_zoo, tmp_path):
    run = tmp_path / "dropped"
    shutil.copytree(llama_zoo.loras["qv"], run / "checkpoint-1")
    (run / "checkpoint-1" / "optimizer.pt").write_bytes(bytes(40 * 2**20))
    drop(page, run)
    expect(page.get_by_label("Name", exact=True).last).to_have_value("dropped")
    page.get_by_role("button", name="Add", exact=True).click()
    expect(page.locator("#notice")).to_have_text("dropped is now at version 1.")
    assert server.show("dropped")["digest"] == server.show("qv")["digest"]

    shutil.copytree(llama_zoo.prompts["short"], run / "checkpoint-2")
    drop(page, run)
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("dropped/checkpoint-2")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a folder").click()
    chooser.value.set_files(run / "checkpoint-2")
    expect(page.locator("#chosen")).to_contain_text("adapter_model.safetensors")
    page.get_by_role("dialog").get_by_label("Name").fill("dropped")
    page.keyboard.press("Tab")
    button(page, "Replace").click()
    expect(page.locator("#notice")).to_have_text("dropped is now at version 2.")
    assert server.show("dropped")["digest"] == server.show("short")["digest"]


def test_a_dropped_run_of_mlx_lm_is_added(page, server, llama_zoo, tmp_path):
    drop(page, save_as_mlx(llama_zoo.loras["qv"], tmp_path / "mac"))
    expect(page.locator("#chosen")).to_contain_text("adapters.safetensors")
    expect(page.locator("#chosen")).not_to_contain_text("0000100")
    page.get_by_role("button", name="Add", exact=True).click()
    expect(page.locator("#notice")).to_have_text("mac is now at version 1.")
    assert server.show("mac")["digest"] == server.show("qv")["digest"]
    server.http.delete("/v1/adapters/mac").raise_for_status()


def test_a_dropped_run_brings_the_files_above_its_adapter(page, server, llama_zoo, tmp_path):
    run = tmp_path / "named"
    policy = shutil.copytree(llama_zoo.loras["qv"], run / "policy")
    (policy / "README.md").rename(run / "README.md")
    (policy / "non_lora_trainables.bin").write_bytes(b"weights")
    (run / "generation_config.json").write_text('{"do_sample": true, "temperature": 3.0}')
    save_swift_arguments(run, system="Be brief.", template_backend="jinja")
    drop(page, run)
    expect(page.get_by_label("Name", exact=True).last).to_have_value("named")
    page.get_by_role("button", name="Add", exact=True).click()
    expect(page.locator("#notice")).to_have_text("named is now at version 1.")
    shown = server.show("named")
    assert (shown["has_chat_template"], shown["has_tokenizer"]) == (True, True)
    assert "'non_lora_trainables.bin' are not applied" in shown["warnings"][0]
    # Here the worker has a process of its own, which must take that temperature too.
    assert server.complete("named", [5, 6], temperature=None)["usage"]["completion_tokens"] == 6
    server.http.delete("/v1/adapters/named").raise_for_status()


def test_add_replace_roll_back_and_remove_by_keyboard(page, server, llama_zoo):
    def add(source, replaces=False):
        page.get_by_label("Search names").focus()
        press(page, "Add adapter")
        page.keyboard.type("team/typed")
        tab_to(page, page.get_by_label("Or a source"))
        expect(page.locator("#replaces")).to_be_visible(visible=replaces)
        page.keyboard.type(f"{source}\n")

    add("/etc")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("--adapter-roots;")
    page.keyboard.press("Escape")
    for number, source in enumerate((llama_zoo.loras["qv"], llama_zoo.loras["wide"]), 1):
        add(source, replaces=number > 1)
        expect(page.locator("#notice")).to_have_text(f"team/typed is now at version {number}.")

    page.get_by_label("Search names").focus()
    page.keyboard.type("typed")
    expect(page.locator("#rows tr")).to_have_count(1)
    press(page, "team/typed", "link")
    expect(page.locator("#versions article")).to_have_count(2)
    press(page, "Roll back to version 1")
    expect(version(page, 1)).to_contain_text("current")
    assert server.show("team/typed")["version"] == 1
    tab_to(page, page.get_by_role("button", name="Remove"))
    for _ in range(3):  # Held down, it confirms nothing.
        page.keyboard.down("Enter")
    page.keyboard.up("Enter")
    assert server.show("team/typed")["version"] == 1
    press(page, "Confirm: remove every version")
    expect(page.locator("#count")).to_have_text("No adapter matches.")
    assert server.http.get("/v1/adapters/team/typed").status_code == 404


def test_a_name_stays_text_and_its_refusal_shows_in_the_dark(page, watched):
    def background():
        return page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    (watched / MARKUP).mkdir()
    expect(row(page, MARKUP)).to_contain_text("refused")
    row(page, MARKUP).get_by_role("link").click()
    expect(page.get_by_role("region", name=MARKUP)).to_contain_text("use at most 128 ASCII letters")
    assert page.locator("img").count() == 0
    (watched / MARKUP).rmdir()


def test_the_playground_streams_side_by_side_and_copies_curl(page, server, llama_zoo, tmp_path):
    prompt = f'it\'s "$HOME" `id` \\ é\n{MARKUP}'
    page.get_by_role("link", name="Playground").click()
    for model in ("wide", "qv + long", "wid"):
        page.get_by_label("Compare with").fill(model)
        page.keyboard.press("Enter")
    page.get_by_label("Route").select_option("Completion")
    page.get_by_label("New tokens").fill("20")
    page.get_by_label("Prompt", exact=True).fill(prompt)
    page.keyboard.press("Control+Enter")

    answers = {}
    for model in ("base", "wide", "qv+long"):
        column = page.get_by_role("article", name=model, exact=True)
        expect(column.locator(".timings")).to_contain_text(re.compile(r"first token \d+ ms"))
        answers[model] = server.complete(model, prompt, max_tokens=20, ignore_eos=False)
        answers[model] = answers[model]["choices"][0]["text"]
        assert column.locator(".answer").text_content() == answers[model]
    assert len(set(answers.values())) == 3
    expect(column.locator(".timings")).to_contain_text("qv@1+long@1")
    expect(page.get_by_role("article", name="wid", exact=True)).to_contain_text("did you mean")

    column.get_by_role("button", name="Copy curl").click()
    expect(column).to_contain_text("Copied")
    line = page.evaluate("navigator.clipboard.readText()")
    assert ADMIN_KEY not in line
    env = {"PATH": os.environ["PATH"], "ADAPTER_SERVER_ADMIN_KEY": ADMIN_KEY}
    reply = subprocess.run(["sh", "-c", line], env=env, capture_output=True, check=True).stdout
    assert json.loads(reply)["choices"][0]["text"] == answers["qv+long"]


def test_a_classifier_is_added_with_labels_and_tried_in_the_playground(
    page, server, llama_zoo, tmp_path
):
    folder = Classifiers(llama_zoo.model, tmp_path).add("guard", lora(), labels=2)
    drop(page, folder)
    expect(page.get_by_label("Name", exact=True)).to_have_value("guard")
    page.get_by_label("Labels (classifiers)").fill(f"safe, {MARKUP}")
    page.get_by_label("Problem").select_option("Several labels")
    page.get_by_role("button", name="Add", exact=True).click()
    expect(page.locator("#notice")).to_contain_text("guard is now")
    page.get_by_role("link", name="Playground").click()
    page.get_by_label("Compare with").fill("guard")
    page.keyboard.press("Enter")
    page.get_by_label("New tokens").fill("4")
    page.get_by_label("Prompt", exact=True).fill("Hello")
    page.keyboard.press("Control+Enter")
    safe, other = server.post("/classify", model="guard", input="Hello")["data"][0]["probs"]
    column = page.get_by_role("article", name="guard", exact=True)
    for line in (f"safe: {safe:.3f}", f"{MARKUP}: {other:.3f}", "guard@1"):
        expect(column).to_contain_text(line)
    assert safe + other != pytest.approx(1)
    server.http.delete("/v1/adapters/guard")


def test_an_answer_shows_while_it_is_made_and_stop_aborts_it(page, server):
    letter = server.post("/tokenize", prompt="a")["tokens"][-1]
    # Many choices make each step slow, so that the answer is far from done when the engine pauses.
    add_to_chats(page, ignore_eos=True, allowed_token_ids=[letter], n=64)
    page.get_by_role("link", name="Playground").click()
    page.get_by_label("New tokens").fill("400")
    page.get_by_label("Temperature").fill("1")
    page.get_by_label("Prompt", exact=True).fill("Go on")
    before = server.metric("vllm:generation_tokens_total")
    page.get_by_role("button", name="Run").click()
    expect(page.locator(".answer")).to_contain_text("aaa")
    with server.paused():
        assert server.metric("vllm:num_requests_running") > 0
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".timings")).to_have_text("stopped")
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
    assert server.metric("vllm:generation_tokens_total") - before < 400 * 64


def test_model_output_stays_text(page):
    add_to_chats(page, structured_outputs={"choice": [MARKUP]})
    page.get_by_role("link", name="Playground").click()
    page.get_by_label("Prompt", exact=True).fill("Write some HTML")
    page.get_by_role("button", name="Run").click()
    expect(page.locator(".answer")).to_have_text(MARKUP)
    assert page.locator("img").count() == 0
