"""Backups of a server that changes, and the answers of the servers that are restored from them."""

import shutil
import time

import pytest

from adapter_server import Client
from tests.support.server import wait_until
from tests.support.upkeep import assert_answers_as, flip, state_after, storm
from tests.tenants.conftest import ADMIN_KEY, Tenant
from tests.upkeep.conftest import server_on

KINDS = ("short", "long", "p-tuned", "qv", "wide", "patterned")


def changing(admin, folders):
    def change(numbers):
        name, kind, dice = f"storm/{numbers.randrange(4)}", numbers.choice(KINDS), numbers.random()
        if dice < 0.7:
            admin.add_adapter(name, folders[kind], labels={"from": kind}, activate=dice < 0.55)
        elif dice < 0.8:
            admin.remove_adapter(name)
        elif dice < 0.9:
            admin.rollback_adapter(name, admin.get_adapter(name).versions[0].version)
        else:
            last = admin.get_adapter(name).versions[-1].version
            admin.update_adapter(name, aliases={"prod": last})

    return change


def assert_is_a_moment_of(all_events, restored, zoo):
    """The restored server is as the first one was after the last event that both have."""
    theirs = Client(restored.url, ADMIN_KEY)
    *events, last = theirs.list_events()
    assert (last.action, events) == ("restore", all_events[: len(events)])
    expected = {name: s for name, s in state_after(events).items() if name.startswith("storm/")}
    found = theirs.list_adapters(search="storm/")
    assert found and expected == {
        a.name: [a.version, {str(v.version): v.digest for v in a.versions}, a.aliases, {}]
        for a in found
    }
    for adapter in found:
        kinds = {version.version: version.labels["from"] for version in adapter.versions}
        pins = {f"@{pin}": n for pin, n in ({n: n for n in kinds} | adapter.aliases).items()}
        for pin, number in (pins | ({"": adapter.version} if adapter.version else {})).items():
            assert_answers_as(restored, adapter.name + pin, zoo, kinds[number])
    assert theirs.check_store().findings == []


@pytest.mark.slow
def test_backups_from_a_storm_answer_as_the_server_did(
    cli, admin, new_tenant, llama_zoo, folders, tmp_path
):
    tenant, backups = new_tenant("survivor"), []
    with storm(changing(admin, folders)) as made:
        for at in range(2):
            wait_until(lambda at=at: len(made) >= 50 * (at + 1))
            before = len(made)
            backups.append(admin.backup(tmp_path / f"{at}.zip"))
            assert len(made) > before and backups[-1].lacking == []
        wait_until(lambda: len(made) >= before + 30)
    admin.revoke_key("survivor")
    added = admin.add_adapter("storm/after", folders["short"])
    numbers = [int(n) for e in admin.list_events() for n in (e.after or {}).get("versions", ())]

    for at, backup in enumerate(backups):
        said = cli("restore", backup.path, "--store", store := tmp_path / f"restored-{at}")
        assert (said.returncode, "survivor/" in said.stdout) == (0, True), said.stderr
        with server_on(llama_zoo, "--store", store) as restored:
            assert_is_a_moment_of(admin.list_events(), restored, llama_zoo)
            assert Tenant(tenant.key, restored.url).ask("base").is_success
            new = [restored.add(name, folders["twin-a"]) for name in ("storm/0", "storm/after")]
            assert min(each["version"] for each in new) > max(numbers)
            assert new[1]["etag"] != added.etag
            numbers += [each["version"] for each in new]


def test_damage_is_found_behind_a_packed_copy_and_mended_while_the_server_runs(
    server, cli, admin, llama_zoo, store, tmp_path
):
    llama_zoo.save_lora("fragile", r=8, target_modules=["q_proj"])
    entries = {}
    for name, scale in (("lora", None), ("lost", 5)):
        source = llama_zoo.prompts["short"] if scale else llama_zoo.folder / "fragile"
        digest = admin.add_adapter(f"check/{name}", source, scale=scale).digest
        entries[name] = store / "adapters" / digest
    assert cli("backup", tmp_path).returncode == 0
    assert time.time() - server.metric("adapter_server_backup_timestamp_seconds") < 60
    wait_until(lambda: entries["lora"].stat().st_mtime + 5.5 < time.time())
    server.complete("check/lora", [5])
    assert list(entries["lora"].glob("packed-*"))
    assert cli("check-store").stdout.endswith("and found no fault.\n")

    flip(entries["lora"] / "adapter_model.safetensors")
    shutil.rmtree(entries["lost"])
    shutil.copytree(entries["lora"], orphan := store / "adapters" / ("f" * 64))
    found = {each.kind: each for each in admin.check_store().findings}
    assert [(found[kind].path, found[kind].versions) for kind in sorted(found)] == [
        (f"adapters/{entries['lora'].name}", ["check/lora@1"]),
        (f"adapters/{entries['lost'].name}", ["check/lost@1"]),
        (f"adapters/{orphan.name}", []),
    ]
    assert "a packed copy still answers" in found["damaged"].remedy
    partial = cli("backup", tmp_path / "partial.zip")
    assert (partial.returncode, "'check/lora@1', 'check/lost@1'" in partial.stdout) == (1, True)

    shutil.rmtree(orphan)
    assert cli("restore", tmp_path, "--mend", "--store", store).returncode == 0
    assert admin.check_store().findings == []
    server.complete("check/lost", [5])
