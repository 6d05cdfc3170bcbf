"""The page never changes what the user typed, and never does more than a button said."""

import shutil
import signal
import time
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.judging.conftest import ADMIN_KEY
from tests.support.browser import (
    button,
    centre,
    drop,
    open_adapter,
    press,
    second_tab,
    tab_to,
    version,
)
from tests.support.server import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def name(versions, llama_zoo):
    return versions(llama_zoo.prompts["twin-a"], llama_zoo.prompts["twin-b"])


@pytest.fixture
def other(page, name):
    """A second tab. Both show the adapter's page."""
    tab = second_tab(page, ADMIN_KEY)
    for each in (tab, page):
        open_adapter(each, name)
    return tab


def type_shares(page, *shares):
    for number, share in enumerate(shares, 1):
        page.get_by_label(f"Share of version {number}").fill(str(share))


def type_fields(page, *texts):
    for text, key in zip(texts, [*["Tab"] * len(texts[1:]), "Enter"], strict=True):
        page.keyboard.type(text)
        page.keyboard.press(key)


def drop_as(page, folder, name):
    drop(page, folder)
    expect(page.get_by_label("Name", exact=True)).to_have_value(folder.name)
    page.get_by_label("Name", exact=True).fill(name)


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def test_typed_shares_stay_and_go_with_the_state_that_was_seen(page, other, client, name):
    type_shares(page, 90, 10)
    type_shares(other, 50, 50)
    button(other, "Apply shares").click()
    expect(page.locator("#changed")).to_contain_text(f"{name} has changed")
    button(page, "Apply shares").click()
    expect(page.locator("#refusal")).to_contain_text("nothing was done")
    expect(page.locator("#refusal")).not_to_contain_text("ETag")
    expect(version(page, 2)).to_contain_text("50% of the traffic")
    assert client.get_adapter(name).traffic == {1: 50, 2: 50}
    expect(page.get_by_label("Share of version 2")).to_have_value("10")
    page.get_by_label("Share of version 2").press("Enter")
    expect(version(other, 2)).to_contain_text("10% of the traffic")

    type_shares(page, 0, 100)
    button(page, "Apply shares").click()
    expect(version(page, 2).locator(".complaint")).to_contain_text("would make version 2 current")
    assert client.get_adapter(name).version == 1


def test_no_control_moves_under_the_pointer(page, client, name, llama_zoo):
    open_adapter(page, name)
    promote = button(page, "Promote version 2")
    promote.hover()
    place = centre(promote)
    client.add_adapter(name, llama_zoo.prompts["short"], activate=False)
    expect(version(page, 3).or_(page.locator("#changed:visible"))).to_be_visible()
    assert centre(promote) == place
    page.wait_for_timeout(600)
    client.remove_adapter(f"{name}@2")
    expect(page.locator("#changed")).to_be_visible()
    assert centre(promote) == place
    page.mouse.click(*place)
    expect(page.locator("#refusal")).to_contain_text("nothing was done")
    assert client.get_adapter(name).version == 1
    expect(button(page, "Promote version 3")).to_have_text("Promote version 3")


def test_replace_says_what_has_changed_and_what_will_end(page, other, client, name, llama_zoo):
    drop_as(page, llama_zoo.prompts["short"], name)
    expect(page.locator("#replaces")).to_contain_text("replaces its version 1 for all requests.")
    type_shares(other, 70, 30)
    button(other, "Apply shares").click()
    expect(other.locator("#notice")).to_contain_text("is split")
    place = centre(button(page, "Replace"))
    button(page, "Replace").click()
    dialog = page.get_by_role("dialog")
    expect(dialog.get_by_role("alert")).to_contain_text("its traffic is now split")
    expect(page.locator("#replaces")).to_contain_text("ends its split between the versions 1 (70%)")
    assert (client.get_adapter(name).version, centre(button(page, "Replace"))) == (1, place)
    button(page, "Replace").click()
    expect(page.locator("#notice")).to_have_text(f"{name} is now at version 3.")


@pytest.mark.parametrize("how", ["a slow click", "a click just after the warning", "Enter"])
def test_a_press_on_add_never_replaces(page, client, name, llama_zoo, how):
    drop(page, llama_zoo.prompts["short"])
    expect(page.get_by_label("Name", exact=True)).to_have_value("short")
    place = centre(button(page, "Add"))
    page.mouse.move(*place)
    # No stall of this machine may count as time to read the warning.
    page.clock.pause_at(time.time() + 60)
    page.get_by_label("Name", exact=True).fill(name)
    if how == "a slow click":
        page.mouse.down()
    elif how == "Enter":
        page.keyboard.press("Enter")
    else:
        page.clock.run_for(200)
        wait_until(page.locator("#replaces").text_content)
        page.mouse.click(*place)
    page.clock.resume()
    if how == "a slow click":
        expect(button(page, "Replace")).to_be_enabled()
        page.mouse.up()
    expect(page.locator("#replaces")).to_contain_text(f"{name} exists")
    page.wait_for_timeout(1000)
    assert (len(client.get_adapter(name).versions), centre(button(page, "Replace"))) == (2, place)


def test_cancel_on_a_stalled_server_cancels(page, server, client, name, llama_zoo):
    drop_as(page, llama_zoo.prompts["short"], name)
    expect(button(page, "Replace")).to_be_enabled()
    with frozen(server):
        button(page, "Replace").click()
        button(page.get_by_role("dialog"), "Cancel").click()
        expect(page.locator("#notice")).to_have_text("Nothing was sent.")
    page.wait_for_timeout(1500)
    assert len(client.get_adapter(name).versions) == 2


def test_escape_after_the_upload_says_what_happened(page, server, client, llama_zoo, tmp_path):
    held = []
    page.route(
        "**/v1/adapters/late",
        lambda r: held.append(r) if r.request.method == "PUT" else r.continue_(),
    )
    drop(page, shutil.copytree(llama_zoo.prompts["short"], tmp_path / "late"))
    expect(page.get_by_label("Name", exact=True)).to_have_value("late")
    with page.expect_request(lambda request: request.method == "PUT"):
        button(page, "Add").click()
    # The bytes got through, although the browser has not heard of that yet.
    client.add_adapter("late", llama_zoo.prompts["short"])
    page.keyboard.press("Escape")
    expect(page.locator("#notice")).to_contain_text("may have come through")
    client.remove_adapter("late")


def test_aliases_and_labels_by_keyboard_and_a_removed_names_history(page, client, name):
    client.create_key(name, "k/")
    open_adapter(page, name)
    tab_to(page, page.get_by_label("Alias", exact=True))
    type_fields(page, "1st", "2")
    expect(page.locator("#set-alias .complaint")).to_contain_text("start with a letter")
    expect(page.get_by_label("Alias", exact=True)).to_be_focused()
    expect(page.locator("#refusal")).not_to_contain_text("JSON")
    page.keyboard.press("Control+a")
    page.keyboard.type("next\n")
    expect(version(page, 2)).to_contain_text("@next")
    tab_to(page, page.get_by_label("Label", exact=True))
    type_fields(page, "eval", "<b>0.9", "2")
    expect(version(page, 2)).to_contain_text("eval: <b>0.9")
    press(page, "Remove alias")
    page.keyboard.press("Enter")
    expect(version(page, 2)).not_to_contain_text("@next")
    press(page, "Remove the label eval of version 2")
    expect(version(page, 2)).not_to_contain_text("eval")
    assert page.evaluate("document.activeElement.tagName") != "BODY"

    press(page, "Remove")
    page.keyboard.press("Enter")
    press(page, f"History of “{name}”, if it was removed", "link")
    expect(page.locator("#gone")).to_contain_text("has been removed")
    actions = page.locator("#history td:nth-child(3)")
    expect(actions).to_have_text(["remove", *["update"] * 4, "stage", "add"])


def test_the_button_says_that_an_alias_which_is_new_meanwhile_will_move(page, client, name):
    open_adapter(page, name)
    page.get_by_label("Alias", exact=True).fill("prod")
    client.update_adapter(name, aliases={"prod": 1})
    button(page, "Show the change").click()
    expect(button(page, "Move alias")).to_be_visible()


def test_a_staged_version_shows_its_own_warning(page, client, name, llama_zoo, tmp_path):
    folder = shutil.copytree(llama_zoo.prompts["short"], tmp_path / "warned")
    (folder / "non_lora_trainables.bin").write_bytes(b"weights")
    client.add_adapter(name, folder, activate=False)
    found = client.get_adapter(name)
    assert [bool(each.warnings) for each in (found, *found.versions)] == [False, False, False, True]
    open_adapter(page, name)
    expect(version(page, 3).locator(".warning")).to_contain_text("are not applied")
