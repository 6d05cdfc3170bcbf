"""`apply` against a real server."""

import json
import shutil
from itertools import count

import pytest
import yaml

from adapter_commons.errors import ForbiddenError, RefusalError, StaleError
from adapter_server.client.declaring import Application
from tests.support.folders import edit_config
from tests.support.server import wait_until
from tests.support.upkeep import assert_answers_as, flip

_numbers = count()


@pytest.fixture
def team():
    """A prefix of the test's own."""
    return f"team{next(_numbers)}/"


@pytest.fixture
def declare(tmp_path, folders, team):
    for name in ("qv", "wide", "patterned", "short", "long"):
        shutil.copytree(folders[name], tmp_path / "runs" / name)

    def write(**adapters):
        document = {"adapters": {team + name: entry for name, entry in adapters.items()}}
        (file := tmp_path / "adapters.yaml").write_text(yaml.safe_dump(document))
        return file

    return write


@pytest.fixture
def sent(monkeypatch):
    """The names whose sources were sent."""
    names, draft = [], Application._draft
    monkeypatch.setattr(Application, "_draft", lambda a, s: names.append(s.name) or draft(a, s))
    return names


def state(admin, team):
    found = admin.list_adapters(search=team)
    return [(each.name, each.etag) for each in found], admin.list_events(limit=1, order="desc")


def test_a_file_becomes_the_state_and_a_second_run_does_nothing(
    server, admin, declare, team, sent, llama_zoo
):
    file = declare(
        bot={
            "source": "runs/qv",
            "labels": {"eval": "0.90"},
            "aliases": ["prod"],
            "keep_loaded": True,
            "candidates": [{"source": "runs/wide", "aliases": ["next"], "traffic": 12.5}],
        },
        style={"source": "runs/short", "shared": True},
        later={"candidates": [{"source": "runs/qv"}]},
    )
    before = state(admin, team)
    assert [each.action for each in admin.apply(file, dry_run=True).data] == ["add"] * 3
    assert (state(admin, team), sent) == (before, [])

    admin.apply(file)

    bot = admin.get_adapter(f"{team}bot")
    assert (bot.version, bot.aliases, bot.traffic) == (
        1,
        {"prod": 1, "next": 2},
        {1: 87.5, 2: 12.5},
    )
    assert (bot.keep_loaded, bot.versions[0].labels) == (True, {"eval": "0.90"})
    assert admin.get_adapter(f"{team}style").shared
    assert admin.get_adapter(f"{team}later").version is None
    for model, folder in (("bot@prod", "qv"), ("bot@next", "wide"), ("style", "short")):
        assert_answers_as(server, team + model, llama_zoo, folder)
    assert len(sent) == 3
    before = state(admin, team)
    again = admin.apply(file)
    assert (again.data, again.unchanged, len(sent), state(admin, team)) == ([], 3, 3, before)


def test_a_release_and_its_revert_upload_nothing(server, admin, declare, team, sent, llama_zoo):
    first = {"source": "runs/qv", "candidates": [{"source": "runs/wide", "traffic": 10}]}
    admin.apply(declare(bot=first))
    (release,) = admin.apply(declare(bot={"source": "runs/wide"})).data
    assert release.changes == ["current: 1 -> 2", "traffic: 1=90 2=10 -> none"]
    assert_answers_as(server, f"{team}bot", llama_zoo, "wide")
    admin.apply(declare(bot={"source": "runs/qv"}))
    assert_answers_as(server, f"{team}bot", llama_zoo, "qv")
    assert (len(sent), len(admin.get_adapter(f"{team}bot").versions)) == (2, 2)


def test_new_files_or_options_in_the_same_folder_are_a_new_version(admin, declare, team, tmp_path):
    admin.apply(declare(a={"source": "runs/qv"}, b={"source": "runs/short"}))
    edit_config(tmp_path / "runs/qv", lora_alpha=32)
    admin.apply(declare(a={"source": "runs/qv"}, b={"source": "runs/short", "scale": 2}))
    assert [admin.get_adapter(team + name).version for name in "ab"] == [2, 2]


def test_what_add_has_brought_is_not_sent_again(admin, declare, team, sent, folders):
    admin.add_adapter(f"{team}uploaded", folders["qv"])
    on_server = {"source": str(folders["wide"])}
    admin._change("PUT", f"{team}named", None, json=on_server)
    file, before = declare(uploaded={"source": "runs/qv"}, named=on_server), state(admin, team)
    assert admin.apply(file).data == admin.apply(file, dry_run=True).data == []
    assert (sent, state(admin, team)) == ([f"{team}named"], before)


def test_a_refused_adapter_changes_no_name_and_the_others_are_not_sent_again(
    admin, declare, team, sent, tmp_path
):
    file = declare(a={"source": "runs/qv"}, b={"source": "runs/wide"})
    weights = tmp_path / "runs/wide/adapter_model.safetensors"
    whole, before = weights.read_bytes(), state(admin, team)
    weights.write_bytes(whole[:100])
    with pytest.raises(RefusalError, match=f"nothing was changed, since adapter '{team}b'"):
        admin.apply(file)
    assert state(admin, team) == before
    weights.write_bytes(whole)
    assert len(admin.apply(file).data) == 2
    assert sent == [team + name for name in "abb"]


def test_a_change_since_the_difference_was_shown_stands(admin, declare, team, folders):
    admin.apply(declare(a={"source": "runs/qv"}, b={"source": "runs/qv"}))
    for meanwhile in (
        lambda: admin.update_adapter(f"{team}a", labels={"by": "hand"}),
        lambda: admin.update_adapter(f"{team}b", aliases={"mine": 1}),
        lambda: admin.add_adapter(f"{team}new", folders["short"]),
    ):
        b = {"source": "runs/qv", "aliases": list(admin.get_adapter(f"{team}b").aliases)}
        plan = admin.plan(declare(a={"source": "runs/wide"}, b=b), prune=True, prefix=team)
        meanwhile()
        before = state(admin, team)
        with pytest.raises(StaleError, match="nothing was changed"):
            plan.run()
        assert state(admin, team) == before


def test_only_prune_removes_and_only_under_the_keys_prefix(
    admin, new_tenant, declare, team, folders
):
    tenant = new_tenant(team[:-1]).client
    admin.add_adapter(other := f"{team[:-1]}x/kept", folders["short"])
    staged = {"source": "runs/qv", "candidates": [{"source": "runs/wide"}]}
    tenant.apply(declare(a=staged, b={"source": "runs/short"}))
    file = declare(a={"source": "runs/qv"})
    assert tenant.apply(file).data == []
    done = tenant.apply(file, prune=True).data
    assert [(each.action, each.changes) for each in done] == [
        ("change", ["delete version 2"]),
        ("remove", ["delete version 1"]),
    ]
    for text in ("", "# nothing\n", "adapters:\n", "adapters: {}", "adapters: {a: [", "[]"):
        file.write_text(text)
        with pytest.raises(RefusalError):
            tenant.apply(file, prune=True)
    assert [each.name for each in admin.list_adapters(search=team[:-1])] == [f"{team}a", other]


def test_a_tenant_sets_only_what_is_its_own(admin, new_tenant, declare, team, tmp_path):
    tenant, own = new_tenant(team[:-1], max_adapters=2).client, {"source": "runs/short"}
    for entries, words in (
        ({"a": own, "b": own | {"shared": True}}, "ask the admin"),
        ({"a": own, "b": own | {"keep_loaded": True}}, "ask the admin"),
        ({"a": own, "b": own, "c": own}, "max_adapters of 2"),
        (
            {"a": own, "b": {"source": "hf://org/repo"}},
            "b' has 'hf://org/repo', but only the admin",
        ),
    ):
        with pytest.raises(ForbiddenError, match=words):
            tenant.apply(declare(**entries))
    (tmp_path / "other.yaml").write_text("adapters: {rival/a: {source: runs/short}}")
    with pytest.raises(ForbiddenError, match="rival/a"):
        tenant.apply(tmp_path / "other.yaml")
    assert tenant.list_adapters() == []

    tenant.apply(declare(a=own, b=own))
    admin.update_adapter(f"{team}b", keep_loaded=True)
    tenant.apply(declare(b=own, c=own), prune=True)
    assert [(a.name, a.keep_loaded) for a in tenant.list_adapters()] == [
        (f"{team}b", True),
        (f"{team}c", False),
    ]


def test_a_running_rollout_goes_on(admin, declare, team):
    entry = {"source": "runs/qv", "candidates": [{"source": "runs/wide"}]}
    admin.apply(declare(bot=entry))
    admin.start_rollout(f"{team}bot", 2)
    admin.apply(declare(bot={"source": "runs/qv", "labels": {"a": "b"}}), prune=True, prefix=team)
    bot = admin.get_adapter(f"{team}bot")
    assert (bot.rollout.state, bot.traffic) == ("running", {1: 95, 2: 5})
    (change,) = admin.apply(declare(bot={"source": "runs/wide"})).data
    assert "end the rollout of version 2" in change.changes


def test_it_mends_a_version_whose_files_are_damaged(server, admin, declare, team, store, llama_zoo):
    admin.apply(file := declare(a={"source": "runs/long", "scale": 1.5}))
    entry = store / "adapters" / admin.get_adapter(f"{team}a").digest
    flip(entry / "adapter_model.safetensors")
    server.refusal("/v1/completions", 503, model=f"{team}a", prompt="a")
    counted = ("load_failures", "failed_requests")
    assert [server.metric(f"adapter_server_{name}_total") for name in counted] == [1, 1]
    assert admin.apply(file).data == []
    server.complete(f"{team}a", [5])


def test_the_commands(cli, admin, declare, team, tmp_path, store):
    candidate = {"source": "runs/wide", "aliases": ["no"], "traffic": 0.5}
    file = declare(a={"source": "runs/qv", "labels": {"n": "007"}, "candidates": [candidate]})
    dry = cli("apply", "-f", file, "--dry-run")
    assert (dry.returncode, dry.stdout.splitlines()[0]) == (1, f"+ {team}a")
    assert "stage version 2 from 'runs/wide'" in dry.stdout
    assert cli("apply", "-f", file).stdout == dry.stdout.replace("1 to add", "1 added")
    assert cli("apply", "-f", tmp_path / "none.yaml", "--dry-run").returncode == 2
    assert cli("apply", "-f", file, "--dry-run").returncode == 0

    with (tmp_path / "runs/qv/adapter_config.json").open("a") as config:
        config.write("\n")
    assert "those weights already: no version has changed" in cli("apply", "-f", file).stdout

    (listed := tmp_path / "today.yaml").write_text(cli("list", "--yaml").stdout)
    same = cli("apply", "-f", listed, "--prune", "--dry-run", "--json")
    assert (same.returncode, json.loads(same.stdout)["data"]) == (0, []), same.stderr
    admin.update_adapter(f"{team}a", current=2, aliases={"no": None})
    admin.apply(listed)
    assert cli("apply", "-f", file, "--dry-run").returncode == 0


def test_the_files_of_a_removed_name_go_although_they_came_as_a_draft(admin, declare, team, store):
    admin.apply(declare(a={"source": "runs/long", "scale": 3}))
    entry = store / "adapters" / admin.get_adapter(f"{team}a").digest
    admin.remove_adapter(f"{team}a")
    wait_until(lambda: not entry.exists())
