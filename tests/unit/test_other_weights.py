"""Which stored versions a server serves, converts again or refuses after its weights changed."""

import asyncio
import shutil
from contextlib import asynccontextmanager

import peft
import pytest

from adapter_commons.admission.limits import Room
from adapter_commons.catalog.records import Origin
from adapter_commons.catalog.requests import Update
from adapter_commons.errors import AdapterError
from adapter_commons.identity.callers import ADMIN
from adapter_commons.store.files import digest_of
from adapter_commons.store.folder import open_store
from adapter_server.kinds import KINDS, read_adapter
from adapter_server.releases import collector
from tests.support.memory_workers import manager_in_memory
from tests.support.models import describe, retrain, save_tiny_model
from tests.support.saved import SHRUNK, give_biases, lora
from tests.support.server import ROOT
from tests.support.zoo import Zoo
from tests.unit.test_store import add

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DERIVED = {
    "dora": lora(use_dora=True),
    "pissa": lora(init_lora_weights="pissa"),
    "olora": lora(init_lora_weights="olora"),
    "tokens": lora(trainable_token_indices=[7]),
    "biases": lora(bias="all"),
    "norms": lora(modules_to_save=["norm"]),
    "head": lora(modules_to_save=["lm_head"]),
    # PEFT saves a copy of the base model's embedding with it, and loads that over any other.
    "copied": lora("embed_tokens"),
    "ia3": peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
}
FREE = ("plain", "soft")


def trained(folder):
    """Two models of one shape, and adapters of the first."""
    old = give_biases(save_tiny_model("llama", folder / "old", attention_bias=True))
    retrain(new := str(shutil.copytree(old, folder / "new")))
    zoo = Zoo(old, folder)
    for name, config in (DERIVED | {"plain": lora()}).items():
        zoo.add(name, config)
    zoo.add("shrunk", lora(), size=SHRUNK)
    zoo.add_prompt("soft", 3)
    return old, new, zoo.loras | zoo.prompts


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("weights"))


@asynccontextmanager
async def server(path, model, flags=None, folder=None):
    rooms = dict.fromkeys(KINDS, Room(4, 64, 4, 4))
    async with manager_in_memory(path, describe(model), 2, rooms=rooms, folder=folder) as (it, _):
        for name, source in (flags or {}).items():
            await it.changes.add(name, source, Origin.FLAG)
        yield it


def served(manager, model):
    with manager.leasing.lease(model) as lease:
        return [part.digest for part in lease.versions[0].adapter.stored]


def converted(source, model):
    return [digest_of(part) for part in read_adapter(source, describe(model)).stored]


def assert_refused(manager, name):
    with pytest.raises(AdapterError, match=f"'{name}' is refused.*base weights.*add it again"):
        served(manager, name)
    assert "not this server's" in manager.descriptions.of(manager.registry.entry(name)).error


def test_all_that_was_derived_is_refused_until_the_old_weights_return(world, tmp_path, caplog):
    old, new, sources = world

    async def run():
        async with server(tmp_path / "store", old) as first:
            for name, source in sources.items():
                await first.changes.add(name, source)
            await first.combiner.compose("pair", ["dora", "soft"])
            await first.combiner.merge("merge", {"pissa": 1, "plain": 1})
            await first.combiner.merge("free-merge", {"plain": 2})
            before = {name: served(first, name) for name in first.registry.names}
        assert "has changed" not in caplog.text
        async with server(tmp_path / "store", new) as second:
            assert "The base model has changed" in caplog.text
            for name in before.keys() - {*FREE, "free-merge"}:
                assert_refused(second, name)
            for name in (*FREE, "free-merge"):
                assert served(second, name) == before[name]
                warnings = second.descriptions.of(second.registry.entry(name)).warnings
                assert "had other weights" in warnings[-1]
            for use in (
                second.combiner.merge("other", {"pissa": 1}),
                second.combiner.compose("other", ["dora", "soft"]),
                second.exporter.export("dora", tmp_path / "export", None, ADMIN),
                second.changes.update("dora", Update(current=1)),
            ):
                with pytest.raises(AdapterError, match="base weights"):
                    await use
            for name in ("dora", "norms", "dora", "norms"):
                assert (await second.changes.add(name, sources[name])).current.number == 2
                assert served(second, name) == converted(sources[name], new)
        async with server(tmp_path / "store", old) as third:
            assert {name: served(third, f"{name}@1") for name in before} == before
            assert_refused(third, "dora")

    asyncio.run(run())


async def assert_each_server_converts_its_flags(world, path, folders=(None, None)):
    """Both run at once on one store."""
    old, new, sources = world
    flags = {name: sources[name] for name in ("dora", "pissa", "copied", "plain")}
    async with server(path, old, flags, folders[0]) as first:
        await first.changes.update("dora", Update(aliases={"best": 1}))
        # The API has replaced this one, and the flag must not take the new version for its own.
        await first.changes.add("pissa", sources["olora"])
        stored = first.catalog.histories()
        async with server(path, new, flags, folders[1]) as second:
            assert second.catalog.histories() == stored
            await first.changes.update("dora", Update(labels={"eval": "1"}))
            for manager, model in ((first, old), (second, new)):
                await manager.follower.sync()
                for digest in second.store.digests():
                    manager.collector.note(digest)
                await manager.collector.collect()
                for name in ("dora", "dora@best", "pissa@1", "copied", "plain"):
                    digests = served(manager, name)
                    assert digests == converted(flags[name.partition("@")[0]], model)
                    for digest in digests:
                        manager.store.verify(digest)
            assert served(first, "dora") != served(second, "dora")
            # The conversions above held the event loop, and a poll that long counts as an outage.
            await second.follower.sync()
            assert_refused(second, "pissa")
            info = second.descriptions.of(await second.changes.update("dora", Update()))
            assert (info.version, info.error) == (1, None) and "other weights" in info.warnings[-1]
            await second.changes.rollback("pissa", None)
            await second.combiner.merge("merge", {"pissa": 1})
            await first.follower.sync()
            assert_refused(first, "merge")


def test_servers_with_different_weights_each_convert_their_flags(world, tmp_path, monkeypatch):
    monkeypatch.setattr(collector, "_GRACE_SECONDS", 0)
    asyncio.run(assert_each_server_converts_its_flags(world, tmp_path))


def test_an_earlier_release_s_versions_are_for_the_first_weights(world, tmp_path):
    old, new, _ = world
    path = shutil.copytree(ROOT / "tests/stores/format-1-catalog-008", tmp_path / "store")

    async def run():
        async with server(path, old) as first:
            before = {name: served(first, f"{name}@1") for name in ("a", "dora", "flagged", "pair")}
        async with server(path, new) as second:
            assert served(second, "a@1") == before["a"]
            for name in ("dora", "flagged", "pair"):
                assert_refused(second, name)
            # An export that needs no base weights is the way to keep a plain LoRA.
            await second.exporter.export("flagged", tmp_path / "export", None, ADMIN)
            await second.changes.add("flagged", tmp_path / "export")
            assert served(second, "flagged") == before["flagged"]
        async with server(path, old) as third:
            assert {name: served(third, f"{name}@1") for name in before} == before

    asyncio.run(run())


def test_a_flag_is_converted_again_if_release_and_weights_change_at_once(world, tmp_path):
    old, new, sources = world

    async def run():
        async with server(tmp_path / "other", old, {"dora": sources["dora"]}) as other:
            fingerprint = other.catalog.histories()["dora"].fingerprint
        with open_store(tmp_path / "store", "m", 2) as folder:
            add(
                folder,
                "dora",
                read_adapter(sources["dora"], describe(old)),
                Origin.FLAG,
                fingerprint,
            )
        async with server(tmp_path / "store", new, {"dora": sources["dora"]}) as manager:
            assert served(manager, "dora@1") == converted(sources["dora"], new)

    asyncio.run(run())


def test_a_flag_keeps_its_template_when_a_new_revision_brings_another(world, tmp_path):
    """A copy of the base model's template is not stored."""
    old, new, sources = world
    flags = {"chat": shutil.copytree(sources["plain"], tmp_path / "chat")}
    shutil.copy(f"{old}/chat_template.jinja", flags["chat"])
    revised = shutil.copytree(new, tmp_path / "revised")
    (revised / "chat_template.jinja").write_text("{{ messages[0].content }}")

    async def has_own_template(model):
        async with server(tmp_path / "store", model, flags) as manager:
            return manager.registry.version("chat@1").adapter.has_chat_template

    assert [asyncio.run(has_own_template(m)) for m in (old, str(revised))] == [False, True]


def test_nothing_is_derived_from_files_that_changed_under_a_running_engine(world, tmp_path):
    old, _, sources = world
    model = shutil.copytree(old, tmp_path / "model")

    async def run():
        async with server(tmp_path / "store", str(model)) as manager:
            await manager.changes.add("dora", sources["dora"])
            original = retrain(model)
            for use in (
                manager.changes.add("pissa", sources["pissa"]),
                manager.transients.load("pissa", sources["pissa"]),
                manager.exporter.export("dora", tmp_path / "export", None, ADMIN),
            ):
                with pytest.raises(AdapterError, match="changed since the server loaded them"):
                    await use
            await manager.changes.add("plain", sources["plain"])
            (model / "model.safetensors").write_bytes(original)
            await manager.changes.add("pissa", sources["pissa"])
            assert served(manager, "pissa") == converted(sources["pissa"], old)

    asyncio.run(run())
