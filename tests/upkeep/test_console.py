"""Sharing, rotation and quotas in the console."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import button, console, open_adapter, picture
from tests.tenants.conftest import ADMIN_KEY, Tenant

pytestmark = pytest.mark.slow


def test_the_admin_shares_a_name_and_a_tenant_finds_it(browser, server, admin, new_tenant, folders):
    tenant = new_tenant("viewer")
    admin.add_adapter("clicked-style", folders["short"])
    tenant.client.add_adapter("viewer/own", folders["qv"])
    with console(browser, server.url, ADMIN_KEY) as page:
        open_adapter(page, "clicked-style")
        button(page, "Share with tenants").click()
        button(page, "Confirm: every tenant may use it").click()
        expect(page.locator("#facts")).to_contain_text("shared with every tenant")
        picture(page, "-shared")
        assert tenant.ask("clicked-style").is_success
        with console(browser, server.url, tenant.key) as theirs:
            open_adapter(theirs, "viewer/own")
            expect(button(theirs, "Remove")).to_be_visible()
            expect(button(theirs, "Share with tenants")).to_be_hidden()
            theirs.get_by_role("link", name="Playground").click()
            asked = []
            theirs.on("request", lambda request: asked.append(request.url))
            theirs.locator("#choose input").press_sequentially("clicked")
            expect(theirs.locator("#suggestions option")).to_have_attribute(
                "value", "clicked-style"
            )
            assert asked.count(f"{server.url}/v1/models") == 1
        button(page, "Stop sharing").click()
        button(page, "Confirm: other tenants lose it").click()
        expect(page.locator("#notice")).to_have_text("clicked-style is no longer shared.")
    assert tenant.ask("clicked-style").status_code == 404


def test_the_admin_rotates_keys_and_changes_quotas(browser, server, admin, new_tenant):
    old = new_tenant("dialled", max_adapters=3, max_bytes=1000)
    with console(browser, server.url, ADMIN_KEY) as page:
        page.get_by_role("link", name="Keys").click()
        line = page.locator("#keys tr").filter(has_text="dialled")
        expect(line).to_contain_text("never")
        button(page, "Change the quotas of the key dialled").click()
        admin.update_key("dialled", max_bytes=2000)
        page.get_by_label("Adapters at most").fill("")
        page.get_by_label("Running at most").fill("4")
        picture(page, "-quotas")
        button(page, "Save quotas").click()
        expect(line).to_contain_text("manage2,000 bytes, 4 running")

        button(page, "Set a tenant's quotas").click()
        page.get_by_label("Whose names start with").fill("dialled")
        page.get_by_label("Adapters at most").fill("7")
        button(page, "Save quotas").click()
        expect(page.get_by_role("dialog")).to_contain_text("up to a slash")
        page.get_by_label("Whose names start with").fill("dialled/")
        button(page, "Save quotas").click()
        expect(page.locator("#quotas")).to_contain_text("dialled/7 adapters")

        button(page, "Rotate dialled").click()
        page.get_by_label("The old secret works for").select_option("0")
        button(page, "Make a new secret").click()
        expect(page.locator("#secret-title")).to_have_text("The secret of the key dialled")
        new = Tenant(page.locator("#secret code").text_content(), server.url)
        assert (old.ask("base").status_code, new.ask("base").status_code) == (401, 200)
        expect(line).not_to_contain_text("never")
        expect(page.locator("#secret")).to_be_visible()
        picture(page, "-rotated")

        button(page, "Rotate the admin key").click()
        page.get_by_label("The old secret works for").select_option("a week")
        button(page, "Make a new secret").click()
        expect(page.locator("#key-history")).to_contain_text("admin rotated admin")
        secret = page.locator("#secret code").text_content()
        assert Tenant(secret, server.url).client.get_caller().role == "admin"
        assert page.evaluate("Object.values(sessionStorage)") == [secret]
