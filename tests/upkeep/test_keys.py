"""Rotating keys, and changing the quotas of keys and tenants."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from adapter_commons.errors import ForbiddenError, NotFoundError
from tests.support.server import wait_until
from tests.tenants.conftest import Tenant


def listed(admin, name):
    (key,) = (key for key in admin.list_keys() if key.name == name)
    return key


def test_both_secrets_work_during_the_overlap_and_count_as_one(server, admin, new_tenant):
    old = new_tenant("turning")
    assert listed(admin, "turning").last_used_at is None
    started, rotation = int(time.time()), admin.rotate_key("turning", 3600)
    new = Tenant(rotation.key, server.url)
    assert old.ask("base").is_success and new.ask("base").is_success
    key = listed(admin, "turning")
    assert key.old_secret_expires_at == rotation.old_secret_expires_at
    assert started <= key.old_secret_used_at <= key.last_used_at <= time.time()
    assert [(row.key, row.requests) for row in new.client.list_usage()] == [("turning", 2)]

    # A shorter overlap holds for all the earlier secrets.
    rotation = admin.rotate_key("turning", 1)
    new = Tenant(rotation.key, server.url)
    wait_until(lambda: time.time() > rotation.old_secret_expires_at)
    assert (old.ask("base").status_code, new.ask("base").status_code) == (401, 200)
    assert "rotation" in old.ask("base").text
    assert listed(admin, "turning").old_secret_expires_at is None


def test_a_leak_ends_all_earlier_secrets_and_a_revocation_all(server, cli, admin, new_tenant):
    def rotated(overlap):
        secret = cli("keys", "rotate", "leaky", "--overlap", overlap).stdout.strip()
        return Tenant(secret, server.url)

    def statuses():
        return [each.ask("base").status_code for each in secrets]

    secrets = [new_tenant("leaky"), rotated("1d"), rotated("0"), rotated("1h")]
    admin.update_key("leaky", expires_at="2999-01-01T00:00Z")
    assert statuses() == [401, 401, 200, 200]
    assert listed(admin, "leaky").old_secret_expires_at < time.time() + 3602
    admin.revoke_key("leaky")
    assert statuses() == [401] * 4
    with pytest.raises(NotFoundError):
        admin.rotate_key("leaky")
    assert [event.action for event in admin.list_events("leaky")][:2] == [
        "create_key",
        "rotate_key",
    ]


def test_a_keys_quota_changes_and_its_secret_stays(cli, new_tenant, folders):
    tenant = new_tenant("growing", max_adapters=0, max_running=5)
    with pytest.raises(ForbiddenError, match="key's max_adapters of 0"):
        tenant.client.add_adapter("growing/a", folders["short"])
    done = cli("keys", "update", "growing", "--max-adapters", "none")
    assert done.stdout == "growing: max_running=5\n"
    tenant.client.add_adapter("growing/a", folders["short"])


def test_a_tenants_quota_binds_all_its_keys_and_those_within_it(cli, admin, new_tenant, folders):
    whole, part = new_tenant("corp"), new_tenant("corp-eu", "corp/eu/")
    cli("quota", "corp/", "--max-adapters", 2)
    admin.set_quota("corp/eu/", max_adapters=1)
    whole.client.add_adapter("corp/eu/a", folders["short"])
    with pytest.raises(ForbiddenError, match="'corp/eu/' to 2, over the tenant's"):
        whole.client.add_adapter("corp/eu/b", folders["short"])
    admin.set_quota("corp/eu/", max_adapters=None)
    whole.client.add_adapter("corp/b", folders["short"])
    with pytest.raises(ForbiddenError, match="'corp/' to 3, over the tenant's"):
        part.client.add_adapter("corp/eu/b", folders["short"])
    assert cli("quota", "corp/").stdout == "corp/: max_adapters=2\n"


@pytest.mark.parametrize("holder", ["key", "tenant"])
def test_max_running_counts_over_secrets_and_over_keys(server, admin, new_tenant, holder):
    first = new_tenant(name := f"busy-{holder}")
    if holder == "key":
        second = Tenant(admin.rotate_key(name).key, server.url)
        admin.update_key(name, max_running=1)
    else:
        second = new_tenant(f"{name}-2", f"{name}/eu/")
        admin.set_quota(f"{name}/", max_running=1)
    with ThreadPoolExecutor() as pool:
        with server.paused():
            running = pool.submit(first.ask, "base")
            wait_until(lambda: server.metric("vllm:num_requests_waiting"))
            refused = second.ask("base")
        assert (refused.status_code, f"this {holder} may run 1" in refused.text) == (429, True)
        assert running.result().is_success
    assert second.ask("base").is_success
