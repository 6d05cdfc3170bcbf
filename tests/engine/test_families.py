"""Each family of models against PEFT, with all its kinds of adapter in mixed batches."""

import shutil

import pytest
from vllm.platforms import current_platform

from adapter_server.cli import main
from lora_bridge.factors import is_vision
from tests.support.families import FAMILIES
from tests.support.family_checks import FamilyZoo
from tests.support.folders import edit_tensors, tensors_of
from tests.support.rigs import VERSIONS, rig_environment
from tests.support.server import ONE_PROCESS, Server
from tests.support.vision import as_url, picture
from tests.support.zoo import TIGHT_FLAGS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not current_platform.is_cpu(), reason="needs vLLM's CPU build"),
]


def cases(families, is_in_ci):
    marks = {True: (), False: pytest.mark.wide}
    return [pytest.param(each, id=each.id, marks=marks[is_in_ci(each)]) for each in families]


def verify(server, zoo, name, *sources):
    """The command exits with 1 unless it passes."""
    given = (word for each in sources for word in ("--source", str(zoo.folder / each)))
    main(["verify", name, *given, "--url", server.url, "--model", zoo.model, "--json"])


def assert_towers_are_verified_and_mixed(server, zoo, capsys):
    assert (server.show("tower")["has_tower"], server.show("all")["has_tower"]) == (True, False)
    # Only an image can tell this adapter from the base model.
    verify(server, zoo, "tower-alone", "tower-alone")
    verify(server, zoo, "0.5*tower+0.5*usual", "tower", "usual")
    # A mix has no digest to compare, and this source has the same LoRA on the language model.
    shutil.copytree(zoo.loras["tower"], zoo.folder / "blinded")
    of_tower = {k: 0 * t for k, t in tensors_of(zoo.loras["tower"]).items() if is_vision(k)}
    edit_tensors(zoo.folder / "blinded", of_tower)
    with pytest.raises(SystemExit):
        verify(server, zoo, "0.5*tower", "blinded")
    assert "more than rounding explains" in capsys.readouterr().out


def assert_a_template_without_images_is_refused(server, zoo):
    files = [("files", (file.name, file.read_bytes())) for file in zoo.loras["usual"].iterdir()]
    files.append(("files", ("chat_template.jinja", b"{{ messages[0].role }}: hello")))
    server.http.put("/v1/adapters/wordy", files=files).raise_for_status()
    image = {"type": "image_url", "image_url": {"url": as_url(picture(0))}}
    body = {"model": "wordy", "messages": [{"role": "user", "content": [image]}]}
    assert "no place for one of its images" in server.refusal("/v1/chat/completions", 400, **body)


@pytest.mark.parametrize("family", cases(FAMILIES, lambda family: family.in_ci))
def test_on_a_cpu(family, tmp_path, capsys):
    zoo = FamilyZoo(family, tmp_path)
    flags = [*zoo.flags(), *TIGHT_FLAGS, "--dtype", family.dtype]
    # Shorter than an image, which this model must see in one step.
    flags += ["--long-prefill-token-threshold", 3] if family.model_type == "gemma3" else []
    # This cache checks an image's hash, which must thus be the same for every adapter.
    flags += ["--mm-processor-cache-type", "shm"] if family.model_type == "qwen3_5" else []
    with Server(flags, ONE_PROCESS) as server:
        zoo.assert_served(server, family.dtype)
        if zoo.blind and family.dtype == "float32":
            assert_towers_are_verified_and_mixed(server, zoo, capsys)
            assert_a_template_without_images_is_refused(server, zoo)
        if family.model_type == "gemma3n_text":
            verify(server, zoo, "prefix", "prefix")


@pytest.mark.parametrize(
    "family", cases((f for f in FAMILIES if f.over_two_ranks), lambda _: False)
)
def test_over_two_ranks(family, tmp_path):
    zoo = FamilyZoo(family, tmp_path)
    flags = [*zoo.flags(), *TIGHT_FLAGS, "--dtype", family.dtype, "--tensor-parallel-size", 2]
    with Server(flags, {"VLLM_CPU_OMP_THREADS_BIND": "0|1"}) as server:
        zoo.assert_served(server, family.dtype, brief=True)


@pytest.mark.parametrize("family", cases((f for f in FAMILIES if f.on_rig), lambda _: False))
def test_on_the_rig(family, tmp_path):
    zoo = FamilyZoo(family, tmp_path)
    flags = [*zoo.flags(), *TIGHT_FLAGS, "--dtype", family.on_rig, "--max-lora-rank", 16]
    flags += ["--worker-cls", "tests.support.workers.RigWorker"]
    env = rig_environment(VERSIONS[-1], gpu_lora=family.on_rig == "float16") | ONE_PROCESS
    with Server(flags, env | {"MAPPINGS": str(tmp_path / "mappings")}) as server:
        zoo.assert_served(server, family.on_rig, brief=True)
