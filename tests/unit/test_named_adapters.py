"""Every kind of source gives an adapter the files that were saved with it, and no others."""

import asyncio
import shutil
from pathlib import Path

import peft
import pytest
import transformers
from huggingface_hub import constants, snapshot_download
from safetensors.torch import save_file
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from adapter_commons.errors import AdapterError, ForbiddenError, TooLargeError
from adapter_commons.identity.options import NO_OPTIONS
from adapter_commons.sources.downloads import fetch
from adapter_commons.sources.marks import folder_mark
from adapter_commons.sources.source import BucketSource, confine, parse_source
from adapter_commons.store.files import digest_of
from adapter_server import Client
from adapter_server.http.uploads import receive_upload
from adapter_server.kinds import read_adapter
from adapter_server.releases.watch import Watcher
from tests.support.folders import tensors_of
from tests.support.memory_workers import manager_in_memory
from tests.support.models import load_model
from tests.support.saved import lora
from tests.support.tokenizers import ENDING, with_end_token
from tests.support.trainers import save_swift_arguments, save_value_head, save_with_trainer
from tests.unit.test_bucket import s3  # noqa: F401 (a fixture)
from tests.unit.test_hub import hub  # noqa: F401 (a fixture)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def saved_run(tiny_llama, tmp_path_factory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_llama)
    with_end_token(tokenizer)
    config = lora(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(load_model(tiny_llama), config, adapter_name="policy")
    save_with_trainer(model, tokenizer, folder := tmp_path_factory.mktemp("saved") / "run")
    return folder


@pytest.fixture
def run(saved_run, tmp_path):
    return shutil.copytree(saved_run, tmp_path / "run")


@pytest.fixture
def flat(run, tmp_path):
    """All files in one folder."""
    folder = shutil.copytree(run, tmp_path / "flat", ignore=shutil.ignore_patterns("policy"))
    return shutil.copytree(run / "policy", folder, dirs_exist_ok=True)


def digests(adapter):
    return [digest_of(part) for part in adapter.stored]


def uploaded(source, folder):
    """What the server makes of what `Client` sends."""

    async def receive(request):
        try:
            await receive_upload(request, folder, 2**24)
        except AdapterError as error:
            return JSONResponse(str(error))
        return JSONResponse(None)

    def call(method, path, if_match, **body):
        app = TestClient(Starlette(routes=[Route("/", receive, methods=["PUT"])]))
        assert app.put("/", **body).json() is None
        return {"name": "a", "use": {"requests": 0, "active": 0, "last_used_at": None}}

    (client := Client())._server.call = call
    client.add_adapter("a", source)
    # Otherwise `apply` would take the upload for one of other files.
    if isinstance(source, Path):
        assert folder_mark(folder, NO_OPTIONS) == folder_mark(source, NO_OPTIONS)
    return folder


@pytest.fixture(params=["folder", "upload", "hub", "cache of the hub", "bucket"])
def read(request, tiny_base, tmp_path_factory, monkeypatch):
    """Reads the adapter in the subfolder `inner` of `top`, through one kind of source."""

    def folder_of(top, inner):
        scratch = tmp_path_factory.mktemp("scratch")
        if request.param == "folder":
            return top / inner
        if request.param == "upload":
            return uploaded(top / inner, scratch)
        if request.param == "bucket":
            objects = request.getfixturevalue("s3").objects
            objects.clear()
            for file in filter(lambda file: file.is_file(), top.rglob("*")):
                objects[f"run/{file.relative_to(top)}"] = file.read_bytes()
            return fetch(parse_source(f"s3://bucket/run/{inner}"), scratch, 2**24)[0]
        request.getfixturevalue("hub").publish("team/run", "main", top)
        if request.param != "hub":
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
            snapshot_download("team/run")
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        return fetch(parse_source("hf://team/run", inner), scratch, 2**24)[0]

    def read(top, inner=""):
        return read_adapter(folder_of(top, inner), tiny_base)

    read.kind = request.param
    return read


def test_a_named_adapter_has_the_files_above_it(read, run, flat, tiny_base):
    expected = read_adapter(flat, tiny_base)
    assert (expected.chat_templates, len(expected.stored)) == ({"default": ENDING}, 2)
    if "hub" not in read.kind:
        assert digests(read(run)) == digests(expected)
    shutil.copytree(run / "policy", run / "ref")
    assert digests(read(run, "policy")) == digests(expected)
    # Without a `Trainer`, PEFT's model card marks the top of the save.
    (run / "training_args.bin").unlink()
    assert digests(read(run, "ref")) == digests(expected)


def test_the_files_of_another_save_are_not_taken(read, run):
    for inner, mark in (("checkpoint-1", "training_args.bin"), ("final", "README.md")):
        shutil.copy(run / mark, shutil.copytree(run / "policy", run / inner))
        assert not (adapter := read(run, inner)).chat_templates and not adapter.beside
    (run / "training_args.bin").unlink()
    (run / "README.md").write_text("# My project")
    assert not (adapter := read(run, "policy")).chat_templates and not adapter.beside


def test_its_own_files_win(run, tiny_llama, tiny_base):
    (run / "policy/chat_template.jinja").write_text("{{ messages }}")
    adapter = read_adapter(run, tiny_base)
    assert (adapter.chat_templates["default"], len(adapter.beside)) == ("{{ messages }}", 1)
    (run / "policy/chat_template.jinja").unlink()
    transformers.AutoTokenizer.from_pretrained(tiny_llama).save_pretrained(run / "policy")
    assert not (adapter := read_adapter(run, tiny_base)).chat_templates and not adapter.beside


def test_a_link_leads_to_the_files_above_its_target(run, tiny_base, tmp_path):
    (tmp_path / "latest").symlink_to(run / "policy")
    assert read_adapter(tmp_path / "latest", tiny_base).chat_templates == {"default": ENDING}


def test_nothing_is_taken_from_above_the_roots(run, tmp_path, s3):  # noqa: F811
    assert confine(run / "policy", [run]) == run / "policy"
    with pytest.raises(ForbiddenError, match="folder above it"):
        confine(run / "policy", [run / "policy"])
    (run / "chat_template.jinja").rename(tmp_path / "outside")
    (run / "chat_template.jinja").symlink_to(tmp_path / "outside")
    with pytest.raises(ForbiddenError, match="--adapter-roots"):
        confine(run / "policy", [run])

    for file in filter(lambda file: file.is_file(), run.rglob("*")):
        s3.objects[f"run/{file.relative_to(run)}"] = file.read_bytes()
    source = BucketSource("s3://bucket/run/policy")
    with pytest.raises(ForbiddenError, match="folder above it"):
        fetch(confine(source, [source]), tmp_path / "got", 2**24)
    folder, _ = fetch(confine(source, [BucketSource("s3://bucket/run")]), tmp_path / "got", 2**24)
    assert (folder / "chat_template.jinja").read_text() == ENDING


def test_a_watched_adapter_follows_the_files_above_it(tiny_llama, tiny_base, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(load_model(tiny_llama), config, adapter_name="policy")
    model.save_pretrained(watched := tmp_path / "watched")

    async def has_template_after_each_change():
        async with manager_in_memory(tmp_path / "store", tiny_base) as (manager, _):
            watcher, found = (
                Watcher(watched, manager.changes, manager.descriptions.source_errors, ()),
                [],
            )
            for now in (0, 100):
                await watcher.scan(now)
                await watcher.scan(now + 50)
                found.append(manager.registry.entry("policy").current.adapter.has_chat_template)
                (watched / "chat_template.jinja").write_text(ENDING)
            return found

    assert asyncio.run(has_template_after_each_change()) == [False, True]


def test_a_value_head_notes_and_other_weights_travel(read, flat):
    save_value_head(flat, {"loss": 0.5, "step": 1})
    save_swift_arguments(flat, system="Be brief.")
    for name in ("non_lora_trainables.bin", "optimizer.pt", "rng_state_0.pth"):
        (flat / name).write_bytes(b"weights")
    adapter = read(flat)
    assert adapter.beside[0].classes
    assert "Be brief." in adapter.chat_templates["default"]
    (warning,) = adapter.warnings
    assert warning.startswith("the weights in 'non_lora_trainables.bin' are not applied")


def test_an_upload_keeps_the_token_in_a_trainers_arguments_here(flat, tmp_path):
    save_swift_arguments(flat, system="Be brief.")
    (tmp_path / "got").mkdir()
    sent = (uploaded(flat, tmp_path / "got") / "args.json").read_text()
    assert ("Be brief." in sent, "secret" in sent) == (True, False)


def test_shards_are_one_adapter(read, flat, tiny_base):
    expected, tensors = digests(read_adapter(flat, tiny_base)), tensors_of(flat)
    (flat / "adapter_model.safetensors").unlink()
    names = [f"adapter_model-0000{at}-of-00002.safetensors" for at in (1, 2)]
    for at, name in enumerate(names):
        save_file(dict(list(tensors.items())[at::2]), flat / name)
    (flat / "adapter_model.safetensors.index.json").write_text(str(names))
    assert digests(read(flat)) == expected
    with pytest.raises(TooLargeError, match="the sum of its shards"):
        read_adapter(flat, tiny_base, max((flat / name).stat().st_size for name in names))
    (flat / names[0]).unlink()
    with pytest.raises(AdapterError, match="not all the shards"):
        read(flat)


def test_a_whole_model_is_called_one(read, tiny_llama, tmp_path):
    with pytest.raises(AdapterError, match="it is a whole model"):
        read(shutil.copytree(tiny_llama, tmp_path / "model"))
