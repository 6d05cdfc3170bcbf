"""Releases, keys and usage in the console, as the admin and as a tenant."""

import shutil
from zipfile import ZipFile

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    button,
    console,
    drop,
    open_adapter,
    picture,
    try_in_playground,
    version,
)
from tests.tenants.conftest import ADMIN_KEY, Tenant

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)>"


def test_a_tenant_releases_a_version_and_sees_only_their_own(
    browser, server, new_tenant, rival, llama_zoo, tmp_path
):
    tenant = new_tenant("shop")
    tenant.client.add_adapter(
        "shop/bot", llama_zoo.loras["qv"], labels={"eval": "0.88", "note": MARKUP}
    )
    tenant.client.update_adapter("shop/bot", aliases={"prod": 1})
    with console(browser, server.url, tenant.key) as page:
        expect(page.locator("#rows tr")).to_have_count(1)
        expect(page.get_by_role("link", name="Keys")).to_be_hidden()
        assert "rival" not in page.content()
        drop(page, shutil.copytree(llama_zoo.loras["wide"], tmp_path / "bot"))
        expect(page.locator("#replaces")).to_contain_text("shop/bot exists")
        page.get_by_label("Stage it").check()
        button(page, "Add").click()
        expect(page.locator("#notice")).to_have_text("shop/bot@2 is staged.")

        open_adapter(page, "shop/bot")
        page.get_by_label("Share of version 1").fill("90")
        page.wait_for_timeout(2000)  # A refresh keeps what was typed.
        page.get_by_label("Share of version 2").fill("10")
        button(page, "Apply shares").click()
        expect(version(page, 2)).to_contain_text("staged10% of the traffic")
        for model, prompt in (
            ("shop/bot@2", "a"),
            ("shop/bot@2", "a" * 600),
            ("shop/bot@prod", "a"),
        ):
            tenant.ask(model, prompt)
        expect(version(page, 2)).to_contain_text("2 requests · 1 error")
        expect(version(page, 1)).to_contain_text(f"note: {MARKUP}")
        expect(version(page, 1)).to_contain_text("@prod")
        assert page.locator("img").count() == 0
        tenant.client.update_adapter("shop/bot", labels={"note": None})
        expect(version(page, 1)).not_to_contain_text("note")
        picture(page, "-split")
        button(page, "Promote version 2").click()
        expect(version(page, 2)).to_contain_text("current100% of the traffic")
        expect(page.locator("#history tr").first).to_contain_text("shoppromotecurrent: 1 → 2")
        with page.expect_download() as download:
            button(page, "Export version 1").click()
        assert download.value.suggested_filename == "shop_bot-1.zip"
        assert "adapter_config.json" in ZipFile(download.value.path()).namelist()

        column = try_in_playground(page, "shop/bot")
        expect(column.locator(".timings")).to_contain_text("shop/bot@2")
        page.get_by_role("link", name="Usage").click()
        expect(page.locator("#usage")).to_contain_text("shop/bot@prod113")
        assert "rival" not in page.content()


def test_the_admin_creates_and_revokes_a_key(browser, server, acme):
    with console(browser, server.url, ADMIN_KEY) as page:
        page.get_by_role("link", name="Keys").click()
        page.get_by_label("Key name").fill("clicked")
        page.get_by_label("Prefix").fill("acme/")
        page.get_by_label("Max running").fill("4")
        button(page, "Create key").click()
        expect(page.locator("#secret")).to_be_visible()
        secret = page.locator("#secret code").text_content()
        assert Tenant(secret, server.url).ask("acme/bot").is_success
        picture(page, "-created")
        with console(browser, server.url, secret) as theirs:
            open_adapter(theirs, "acme/bot")
            expect(button(theirs, "Remove")).to_be_hidden()
            line = page.get_by_role("row").filter(has_text="clicked")
            button(line, "Revoke").click()
            button(line, "Confirm: revoke clicked").click()
            expect(line).to_contain_text("4 runningrevoked")
            expect(theirs.locator("#trouble")).to_contain_text("was revoked")
            expect(theirs.locator("#adapter-page")).to_be_hidden()
        page.get_by_role("link", name="Usage").click()
        expect(page.locator("#usage")).to_contain_text("clickedacme/bot1")
        assert secret not in page.content()
