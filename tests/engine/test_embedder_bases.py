"""Base models that are embedders themselves, against sentence-transformers."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer

from adapter_commons.errors import AdapterError, StartupError
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.identity.options import NO_OPTIONS
from adapter_server.bridge.frontend.startup.flags import parse_serve_flags
from adapter_server.bridge.frontend.startup.model import load_model_config
from adapter_server.kinds import read_adapter
from adapter_server.trust.check import run_check
from lora_bridge.embedder.reader import base_embedder
from tests.support.embedders import PROMPTS, Embedders, sentence_model
from tests.support.models import CONTEXT, WIDTH, describe, load_model, save_tiny_model
from tests.support.pooled import vectors_of
from tests.support.server import ONE_PROCESS, SMALL_CACHE, Server

pytestmark = pytest.mark.slow
TEXTS = ["Hi", "Where does the river meet the sea?", "It is cut, since it is too long. " * 4]
_LENGTH = 48


def save_whole(model, folder, mode="lasttoken", **options):
    torch.manual_seed(0)
    options |= {"prompts": PROMPTS, "default_prompt_name": "query", "length": _LENGTH}
    sentence_model(model, mode, **options).save_pretrained(str(folder), create_model_card=False)
    return str(folder)


def edit(folder, file="config.json", **changes):
    path = Path(folder, file)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


def configured(model, *flags):
    return load_model_config(parse_serve_flags([str(model), *flags]))


def encoded(model):
    if not isinstance(model, SentenceTransformer):
        model = SentenceTransformer(str(model), device="cpu")
    return model.encode(TEXTS, batch_size=1, convert_to_tensor=True)


def serving(model, *flags):
    names = ("--served-model-name", "base", "--dtype", "float32")
    return Server([model, *names, *SMALL_CACHE, *flags], ONE_PROCESS)


def assert_same(served, expected):
    torch.testing.assert_close(served, expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def headless(tiny_llama, tmp_path_factory):
    """A `LlamaModel`, whose files have no head and no `model.` in their names."""
    return save_whole(tiny_llama, tmp_path_factory.mktemp("headless"), "mean", dense=32)


@pytest.fixture(scope="module")
def adapters(headless, tmp_path_factory):
    made = Embedders(headless, tmp_path_factory.mktemp("embedders"))
    made.add("saved", "lasttoken", length=CONTEXT)
    made.folders["bare"] = made.add_bare("bare")
    return made


def test_a_headless_base_serves_its_own_vectors_and_its_adapters(headless, adapters):
    inheriting = SentenceTransformer(headless, device="cpu")
    inheriting[0].model = adapters.reference("bare")
    expected = {
        "base": encoded(headless),
        "saved": adapters.vectors("saved", TEXTS),
        "bare": encoded(inheriting),
    }
    assert (expected["bare"] - expected["base"]).abs().max() > 0.01
    given = [f"{name}={folder}" for name, folder in adapters.folders.items()]
    with serving(headless, "--lora-modules", *given) as server:
        for name, vectors in expected.items():
            assert_same(vectors_of(server, name, TEXTS), vectors)
        reply = server.http.post("/v1/completions", json={"model": "base", "prompt": "Hi"})
        assert (reply.status_code, "head" in reply.text) == (400, True)
        assert "does not use" not in server.log


def test_a_tied_base_with_older_files_embeds_and_generates(tmp_path):
    """As Qwen3-Embedding: its config names the language model, and its tensors' names are bare."""
    source = save_tiny_model("qwen3", tmp_path / "source")
    model = save_whole(source, tmp_path / "whole", chat=False)
    edit(model, architectures=["Qwen3ForCausalLM"])
    Path(model, "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": _LENGTH}))
    prompt = list(range(5, 5 + 2 * _LENGTH))
    with torch.no_grad():
        logprobs = load_model(source)(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    with serving(model) as server:
        assert_same(vectors_of(server, "base", TEXTS), encoded(model))
        (choice,) = server.complete("base", prompt, max_tokens=1)["choices"]
    assert choice["token_ids"] == [logprobs.argmax()]
    assert_same(torch.tensor(choice["logprobs"]["token_logprobs"][0]), logprobs.max())


@pytest.mark.parametrize(
    ("name", "pooling"), [("saved", ("lasttoken", WIDTH)), ("bare", ("mean", 32))]
)
def test_check_reads_adapters_of_such_a_base(headless, adapters, name, pooling, capsys):
    run_check(adapters.folders[name], NO_OPTIONS, [headless], as_json=True)
    out = capsys.readouterr().out
    verdict = json.loads(out[out.index("{\n") :])
    assert (verdict["fits"], verdict["pooling"], verdict["dimensions"]) == (True, *pooling)


def test_weights_are_found_under_bare_names(headless, tiny_llama):
    checkpoint, module = Checkpoint(headless), "model.layers.1.mlp.up_proj"
    assert (checkpoint.has_bare_names, checkpoint.lacks_head) == (True, True)
    assert torch.equal(checkpoint.weight(module), Checkpoint(tiny_llama).weight(module))
    assert checkpoint.is_needed_for_text("layers.1.mlp.up_proj.weight")


@pytest.mark.parametrize("is_pickled", [False, True])
def test_a_language_model_with_a_pooling_config_keeps_its_head(tiny_llama, tmp_path, is_pickled):
    model = edit(save_whole(tiny_llama, tmp_path, "cls"), architectures=["LlamaForCausalLM"])
    tensors = load_file(f"{tiny_llama}/model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    if is_pickled:
        torch.save(tensors, tmp_path / "pytorch_model.bin")
    else:
        save_file(tensors, tmp_path / "model.safetensors")
    config, base = configured(model), describe(model)
    assert (config.runner_type, config.hf_config.tie_word_embeddings) == ("generate", False)
    assert (base.checkpoint.has_bare_names, base.checkpoint.lacks_head) == (False, False)
    with pytest.raises(AdapterError, match=r"base model's pooling is not served.*'cls'"):
        base_embedder(base)


def test_an_embedder_takes_vllms_flags_unless_they_would_change_its_vectors(headless):
    config = configured(headless, "--runner", "pooling", "--convert", "embed")
    assert (config.runner_type, config.convert_type) == ("generate", "none")
    with pytest.raises(StartupError, match=r"--pooler-config is not supported.*leave it out"):
        configured(headless, "--pooler-config", '{"pooling_type": "MEAN"}')


@pytest.mark.parametrize(
    ("changes", "sign"),
    [
        ({"is_causal": False}, "is_causal is false"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention is set"),
        ({"text_config": {"is_causal": False}}, "is_causal is false"),
        ({"architectures": ["LlamaBidirectionalModel"]}, "LlamaBidirectionalModel is an encoder"),
    ],
)
def test_a_bidirectional_base_is_refused(tiny_llama, tmp_path, changes, sign):
    with pytest.raises(StartupError, match=rf"bidirectional attention \({sign}\).*`vllm serve`"):
        configured(edit(save_whole(tiny_llama, tmp_path), **changes))


@pytest.mark.parametrize("architecture", ["BertModel", "BertForMaskedLM"])
@pytest.mark.parametrize("is_embedder", [False, True])
def test_an_encoder_is_refused(tmp_path, architecture, is_embedder):
    transformers.BertConfig(architectures=[architecture]).save_pretrained(tmp_path)
    if is_embedder:
        (tmp_path / "modules.json").write_text("[]")
    with pytest.raises(StartupError, match=r"bidirectional attention \(bert is an encoder\)"):
        configured(tmp_path)


def test_a_reranker_that_scores_by_tokens_needs_a_head(headless, tiny_llama, tmp_path):
    folder = Embedders(tiny_llama, tmp_path).add_reranker("rank")
    with pytest.raises(AdapterError, match="without an output head"):
        read_adapter(folder, describe(headless))


def test_an_embedder_that_runs_its_own_code_gives_no_vectors(tiny_llama, tmp_path):
    """That code may attend in both directions, with no sign of it in the config."""
    model = save_whole(tiny_llama, tmp_path / "own")
    edit(model, auto_map={"AutoModel": "modeling.Own"})
    with pytest.raises(AdapterError, match="code of its own"):
        base_embedder(describe(model))
    with pytest.raises(AdapterError, match="code of its own"):
        read_adapter(Embedders(tiny_llama, tmp_path).add("adapter"), describe(model))
