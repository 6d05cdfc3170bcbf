"""A folder of sentence-transformers arrives whole from every kind of source."""

import asyncio
import shutil

import peft
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Router

from adapter_commons.admission.limits import Room
from adapter_commons.errors import AdapterError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.encoding import PoolingMode
from adapter_server.kinds import KINDS, read_adapter
from adapter_server.releases.watch import Watcher
from tests.support.embedders import sentence_model
from tests.support.memory_workers import manager_in_memory
from tests.unit.test_bucket import s3  # noqa: F401 (a fixture)
from tests.unit.test_check import check  # noqa: F401 (a fixture)
from tests.unit.test_embedders import POOLING, digests, edit, edited, saved  # noqa: F401
from tests.unit.test_hub import hub  # noqa: F401 (a fixture)
from tests.unit.test_named_adapters import read  # noqa: F401 (a fixture)

# ruff: noqa: F811 (the fixtures)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROOMS = dict.fromkeys(KINDS, Room(4, 8, 8, 4))


def with_lora(model):
    model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", target_modules=["q_proj"]))
    return model


@pytest.mark.parametrize("name", ["dense", "tokens"])
def test_the_folder_arrives_whole(read, saved, tiny_base, name):
    expected = digests(read_adapter(saved.folders[name], tiny_base))
    assert digests(read(saved.folders[name])) == expected


def test_a_reranker_that_lacks_its_modules_is_no_chat_adapter(read, edited):
    with pytest.raises(AdapterError, match=r"modules\.json is missing"):
        read(edited("tokens", {"modules.json": None}))


def test_a_reranker_below_its_modules_is_no_chat_adapter(read, edited):
    """A `PeftModel` saves a named adapter so."""
    (inner := (top := edited("tokens", {"training_args.bin": ""})) / "named").mkdir()
    for file in list(top.glob("adapter_*")):
        file.rename(inner / file.name)
    for subfolder in ["named"] if "hub" in read.kind else ["named", ""]:
        with pytest.raises(AdapterError, match="lies in 'named'; move that subfolder's files up"):
            read(top, subfolder)


def test_a_router_is_refused_by_name(tiny_llama, tiny_base, tmp_path):
    sides = [list(with_lora(sentence_model(tiny_llama))) for _ in range(2)]
    model = SentenceTransformer(modules=[Router.for_query_document(*sides)], device="cpu")
    model.save_pretrained(str(tmp_path), create_model_card=False)
    with pytest.raises(AdapterError, match="Router"):
        read_adapter(tmp_path, tiny_base)
    with pytest.raises(AdapterError, match=r"modules\.json is missing"):
        read_adapter(tmp_path / "query_0_Transformer", tiny_base)


def test_the_checkpoint_of_a_trainer(saved, tiny_base, tmp_path):
    folder = shutil.copytree(saved.folders["dense"], tmp_path / "checkpoint-1")
    for name in ("training_args.bin", "optimizer.pt", "rng_state.pth", "trainer_state.json"):
        (folder / name).touch()
    expected = digests(read_adapter(saved.folders["dense"], tiny_base))
    # The trainer saves the final model above its checkpoints.
    for source in (tmp_path, folder):
        adapter = read_adapter(source, tiny_base)
        assert (digests(adapter), adapter.warnings) == (expected, ())
        shutil.copytree(saved.folders["last"], tmp_path, dirs_exist_ok=True)


def test_a_watched_folder_follows_its_pooling(saved, tiny_base, tmp_path):
    folder = shutil.copytree(saved.folders["dense"], tmp_path / "watched/a")

    async def after_each_change():
        async with manager_in_memory(tmp_path / "store", tiny_base, rooms=ROOMS) as (manager, _):
            errors, found = {}, []
            watcher = Watcher(folder.parent, manager.changes, errors, ())
            for now in (0, 100, 200):
                await watcher.scan(now)
                await watcher.scan(now + 50)
                assert errors == {}
                current = manager.registry.entry("a").current
                found.append((current.number, current.adapter.kind, current.adapter.pooling.mode))
                edit(folder / POOLING, {"pooling_mode": "lasttoken"})
            return found

    first, changed = (1, Kind.EMBEDDER, PoolingMode.MEAN), (2, Kind.EMBEDDER, PoolingMode.LAST)
    assert asyncio.run(after_each_change()) == [first, changed, changed]


def test_check_describes_them(check, saved):
    for name, flags, words in [
        ("dense", [], "an embedder: rank 4, with mean pooling and 32 dimensions\nIt fits"),
        ("bare", ["--pooling", "last"], "with lasttoken pooling and 128 dimensions\nIt fits"),
        ("bare", [], "It is refused: its task_type is FEATURE_EXTRACTION, but nothing says"),
        ("tokens", [], "a reranker: rank 4, with its own chat template\nIt fits"),
        ("head", [], "a reranker: rank 4\nIt fits"),
    ]:
        code, output = check(saved.folder / name, *flags)
        assert words in output
        assert code == ("It fits" not in words)
