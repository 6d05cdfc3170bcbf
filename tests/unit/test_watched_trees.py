"""A watched folder whose subfolders group adapters."""

import asyncio
import shutil
from argparse import Namespace

from adapter_commons.sources.trees import names_in
from adapter_server.releases.watch import Watcher
from adapter_server.startup.declared import declared_names, watched_names
from tests.support.memory_workers import manager_in_memory


def test_a_group_gives_its_name_to_its_adapters_and_a_save_stays_one(tmp_path):
    card = "---\nlibrary_name: peft\n---"
    for path, text in {
        "plain/adapter_config.json": "",
        "plain/checkpoint-5/adapter_config.json": "",
        "only/support/adapter_config.json": "",
        "acme/README.md": "Our adapters",
        "acme/.DS_Store": "",
        "acme/.staging/adapter_config.json": "",
        "acme/eu/sql/adapter_config.json": "",
        "acme/unfinished/notes.txt": "",
        "acme/named/README.md": card,
        "acme/named/policy/adapter_config.json": "",
        "acme/run/checkpoint-10/adapter_config.json": "",
        "logs/a/b/today.txt": "",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    (tmp_path / "acme/eu/up").symlink_to(tmp_path)
    assert sorted(names_in(tmp_path)) == [
        *("acme/eu/sql", "acme/named", "acme/run", "acme/unfinished"),
        *("logs", "only/support", "plain"),
    ]


def test_nested_names_come_and_go_and_count_at_a_start(llama_zoo, tiny_base, tmp_path):
    watched = tmp_path / "watched"
    args = Namespace(watch=watched, prompt_adapters=[], lora_modules=[])

    def copy(name):
        shutil.copytree(llama_zoo.prompts["short"], watched / name)

    async def names_after(*changes):
        async with manager_in_memory(tmp_path / "store", tiny_base) as (manager, _):
            watcher, found = Watcher(watched, manager.changes, {}, ()), []
            for now, change in enumerate(changes):
                change()
                await watcher.scan(100 * now), await watcher.scan(100 * now + 50)
                found.append(list(manager.registry.names))
                assert declared_names(args, watched_names(args, manager.catalog)) == set(found[-1])
            return found

    changes = [lambda: copy("acme/support"), lambda: copy("acme/sql")]
    changes.append(lambda: shutil.rmtree(watched / "acme/support"))
    changes.append((watched / "acme/config.json").touch)
    expected = [["acme/support"], ["acme/sql", "acme/support"], ["acme/sql"], ["acme/sql"]]
    assert asyncio.run(names_after(*changes)) == expected


def test_a_served_name_stays_when_its_weights_lie_in_a_subfolder(tmp_path):
    (tmp_path / "support/final").mkdir(parents=True)
    (tmp_path / "support/final/adapter_config.json").touch()
    assert (names_in(tmp_path), names_in(tmp_path, ["support"])) == (["support/final"], ["support"])
