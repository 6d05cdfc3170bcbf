"""`adapter-server verify` on embedders and rerankers."""

import json
import shutil

import peft
import pytest
from safetensors.torch import load_file, save_file

from adapter_server import Client
from adapter_server.cli import main
from tests.engine import test_embedders as served
from tests.engine.test_embedders import EXACT, KEY, TEXTS, gap
from tests.support.embedders import PROMPTS, Embedders, sentence_model
from tests.support.pooled import vectors_of
from tests.support.server import ONE_PROCESS, SMALL_CACHE, Server

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
zoo, embedders, server, admin = served.zoo, served.embedders, served.server, served.admin
SETTINGS, WEIGHTS = "config_sentence_transformers.json", "adapter_model.safetensors"


@pytest.fixture
def verify(server, capsys):
    def run(name, folder, *flags, server=server):
        """The report, once its exit status has been checked."""
        flags = ["--source", folder, *flags, "--url", server.url, "--key", KEY, "--json"]
        capsys.readouterr()
        status = 0
        try:
            main(["verify", name, *map(str, flags)])
        except SystemExit as end:
            status = end.code
        out, err = capsys.readouterr()
        report = json.loads(out) if out else {"passed": False, "problems": [f"{status} {err}"]}
        assert report["passed"] == (not status)
        return report | {"problems": "; ".join(report["problems"])}

    return run


def edited(folder, copy, file, **changes):
    path = shutil.copytree(folder, copy) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return copy


@pytest.mark.parametrize(
    ("name", "inputs"),
    [("last", 13), ("mean", 12), ("dense", 13), ("by-tokens", 13), ("by-head", 9)],
)
def test_verify_passes_with_each_prompt_and_a_cut_text(verify, embedders, name, inputs):
    report = verify(name, embedders.folders[name])
    assert (report["problems"], report["inputs"]) == ("", inputs)
    assert report["reference"] == "sentence-transformers"
    assert report["largest_difference"] <= EXACT


@pytest.mark.parametrize(
    ("name", "file", "changes", "words"),
    [
        ("last", "1_Pooling/config.json", {"pooling_mode": "mean"}, "explains for the texts"),
        ("last", SETTINGS, {"prompts": {"query": "Ask: "}}, "explains for the prompt 'query';"),
        ("last", SETTINGS, {"prompts": {"code": "Code: "}}, "refuses the prompt 'code'"),
        ("last", "tokenizer_config.json", {"model_max_length": 99}, "for a text that is cut;"),
        ("dense", SETTINGS, {"truncate_dim": 16}, "gives 20 values, and the source 16"),
        ("by-tokens", SETTINGS, {"prompts": {"strict": "Be lax."}}, "for the prompt 'strict';"),
        ("by-tokens", "1_LogitScore/config.json", {"true_token_id": 71}, "for the texts"),
        ("by-head", SETTINGS, {"activation_fn": "torch.nn.Identity"}, "explains for the scores;"),
    ],
)
def test_verify_fails_for_other_settings(verify, embedders, tmp_path, name, file, changes, words):
    folder = edited(embedders.folders[name], tmp_path / "copy", file, **changes)
    problems = verify(name, folder)["problems"]
    assert words in problems
    assert "the digests differ" in problems


@pytest.mark.parametrize(
    ("name", "file"),
    [("last", WEIGHTS), ("dense", "2_Dense/model.safetensors"), ("by-head", WEIGHTS)],
)
def test_verify_fails_for_other_weights(verify, embedders, tmp_path, name, file):
    path = shutil.copytree(embedders.folders[name], tmp_path / "copy") / file
    save_file({key: tensor * 1.1 for key, tensor in load_file(path).items()}, path)
    problems = verify(name, tmp_path / "copy")["problems"]
    assert "more than rounding explains" in problems
    assert "the digests differ" in problems


def test_verify_takes_another_path_for_the_base_model(verify, zoo, embedders, tmp_path):
    changes = {"base_model_name_or_path": str(tmp_path / "gone")}
    folder = edited(embedders.folders["dense"], tmp_path / "copy", "adapter_config.json", **changes)
    assert "give --model" in verify("dense", folder)["problems"]
    assert verify("dense", folder, "--model", zoo.model)["passed"]


def test_verify_refuses_another_kind_and_runs_no_code(verify, embedders, tmp_path):
    for name, source in (("chat", "last"), ("last", "by-head"), ("by-tokens", "last")):
        assert "not the kind of adapter" in verify(name, embedders.folders[source])["problems"]
    folder = shutil.copytree(embedders.folders["last"], tmp_path / "copy")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    modules = json.loads((folder / "modules.json").read_text())
    modules[1]["type"] = "own.Pooling"
    (folder / "modules.json").write_text(json.dumps(modules))
    assert "its own code, which never runs" in verify("last", folder)["problems"]
    assert not (tmp_path / "ran").exists()


def test_verify_compares_a_reranker_with_several_labels(verify, admin, zoo, tmp_path):
    folder = Embedders(zoo.model, tmp_path).add_reranker("nli", by_tokens=False, labels=3)
    admin.add_adapter("verified-nli", folder, label_names=["yes", "no", "maybe"])
    assert verify("verified-nli", folder)["problems"] == ""


def test_a_dora_keeps_the_magnitudes_of_its_training(server, verify, admin, zoo, tmp_path):
    made = Embedders(zoo.model, tmp_path)
    config = peft.LoraConfig(r=4, target_modules=["v_proj", "down_proj"], use_dora=True)
    info = admin.add_adapter("dora", made.add("dora", config=config))
    assert "magnitudes" in "".join(info.warnings)
    expected = made.trained["dora"].encode(TEXTS, batch_size=1, convert_to_tensor=True)
    assert gap(vectors_of(server, "dora", TEXTS), expected) <= EXACT
    assert verify("dora", made.folders["dora"])["problems"] == ""
    # The warning holds for as long as this does.
    assert gap(made.vectors("dora", TEXTS), expected) > 10 * EXACT


def test_verify_compares_a_bare_folder_with_peft(verify, admin, zoo, tmp_path):
    made = Embedders(zoo.model, tmp_path)
    prompt = peft.PromptTuningConfig(task_type="FEATURE_EXTRACTION", num_virtual_tokens=3)
    cases = [
        (zoo.folder / "chat", {"pooling": "lasttoken"}),
        (made.add_bare("prompted", prompt), {"pooling": "lasttoken"}),
        (made.add_bare("bare"), {"pooling": "mean", "normalize": False}),
    ]
    for folder, options in cases:
        admin.add_adapter("verified", folder, **options)
        report = verify("verified", folder)
        assert (report["problems"], report["reference"]) == ("", "PEFT")
    for flags in (("--pooling", "lasttoken"), ("--normalize",)):
        assert "more than rounding explains" in verify("verified", folder, *flags)["problems"]


def test_verify_knows_that_a_bare_folder_inherits_the_pooling(verify, zoo, tmp_path):
    options = {"dense": 24, "length": 60, "prompts": PROMPTS, "default_prompt_name": "query"}
    base = str(tmp_path / "base")
    sentence_model(zoo.model, "mean", **options).save_pretrained(base, create_model_card=False)
    folder = Embedders(base, tmp_path).add_bare("bare")
    flags = [base, "--dtype", "float32", "--admin-key", KEY, *SMALL_CACHE]
    with Server(flags, ONE_PROCESS, KEY) as server:
        admin, own = Client(str(server.url), KEY), ("--pooling", "last", "--no-normalize")
        admin.add_adapter("heir", folder)
        admin.add_adapter("own", folder, pooling="lasttoken", normalize=False)
        report = verify("heir", folder, server=server)
        assert (report["problems"], report["inputs"]) == ("", 13)
        assert verify("own", folder, *own, server=server)["problems"] == ""
        assert "more than rounding explains" in verify("own", folder, server=server)["problems"]
