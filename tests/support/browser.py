"""The console in real Chromium. CONSOLE_SCREENSHOTS=DIR keeps a picture of each page's end."""

import os
import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "the console's tests need chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@contextmanager
def console(browser, url, key=None):
    """Also checks that the page raises nothing, and fetches from nowhere else."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    page, problems, fetched = context.new_page(), [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda alert: problems.append(alert.message))
    page.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
    page.on("request", lambda sent: fetched.append(sent.url))
    try:
        page.goto(f"{url}/ui/")
        if key:
            enter_key(page, key)
            expect(page.locator("#base-model")).not_to_be_empty()
            expect(page.get_by_role("dialog")).to_have_count(0)
        yield page
    finally:
        picture(page)
        context.close()
    assert problems == []
    own = tuple(f"{url}/{path}" for path in ("ui", "v1/", "classify", "rerank"))
    assert all(sent.startswith(own) for sent in fetched)


def picture(page, ending=""):
    if folder := os.environ.get("CONSOLE_SCREENSHOTS"):
        test = re.search(r"::(\w+)", os.environ["PYTEST_CURRENT_TEST"])[1]
        page.screenshot(path=f"{folder}/{test}{ending}.png")


def enter_key(page, key):
    expect(page.get_by_label("Key", exact=True)).to_be_focused()
    page.keyboard.type(f"{key}\n")


def row(page, name):
    return page.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def version(page, number):
    return page.get_by_role("article", name=f"Version {number}", exact=True)


def open_adapter(page, name):
    page.get_by_role("link", name="Adapters").click()
    page.get_by_label("Search names").fill(name)
    page.get_by_role("link", name=name, exact=True).click()
    expect(page.locator("#details")).to_be_visible()


def add_source(page, name, source):
    button(page, "Add adapter").click()
    page.get_by_label("Name", exact=True).fill(name)
    page.get_by_label("Or a source").fill(source)
    button(page, "Add").click()
    expect(page.locator("#notice")).to_have_text(f"{name} is now at version 1.")


def try_in_playground(page, model, tokens=4):
    add_column(page, model)
    page.get_by_label("New tokens").fill(str(tokens))
    page.get_by_label("Prompt", exact=True).fill("Hello")
    page.keyboard.press("Control+Enter")
    return page.get_by_role("article", name=model, exact=True)


def rank_in_playground(page, model, query, texts):
    """The route must be the one that ranks."""
    page.get_by_label("Query", exact=True).fill(query)
    page.get_by_label("Texts, one a line").fill("\n\n".join(texts))
    page.keyboard.press("Control+Enter")
    return page.get_by_role("article", name=model, exact=True)


def add_column(page, model):
    page.get_by_role("link", name="Playground").click()
    expect(page.get_by_role("article").first).to_be_visible()
    page.get_by_label("Compare with").fill(model)
    page.keyboard.press("Enter")


def drop(page, folder):
    """As the desktop does it."""
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(folder)], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 600, "y": 300, "data": data})


def tab_to(page, control):
    for _ in range(40):
        if control.and_(page.locator(":focus")).count():
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"the keyboard does not reach {control}")


def press(page, name, role="button"):
    tab_to(page, page.get_by_role(role, name=name, exact=True))
    page.keyboard.press("Enter")


def second_tab(page, key):
    """It shares the browser's connections with `page`, and has its own session."""
    tab = page.context.new_page()
    tab.goto(page.url.partition("#")[0])
    enter_key(tab, key)
    expect(tab.locator("#base-model")).not_to_be_empty()
    return tab


def centre(control):
    box = control.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
