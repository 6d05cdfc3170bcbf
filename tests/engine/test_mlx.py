"""What MLX-LM saves, against MLX's own logprobs."""

import json
from dataclasses import replace

import pytest
import torch
from vllm.platforms import current_platform

from adapter_commons.identity.options import NO_OPTIONS
from adapter_commons.sources.mlx_names import MODEL_TYPES, UNSURE_OF_TIE
from adapter_server import Client
from adapter_server.trust.mlx import as_peft
from adapter_server.trust.reference import Reference
from tests.support.families import FAMILIES
from tests.support.mlx import TOKENS, YARN, as_published, job, mlx_logprobs, run_mlx, save_miniature
from tests.support.models import describe, retrain, save_tiny_model
from tests.support.parity import TOLERANCES, concurrently
from tests.support.server import ONE_PROCESS, Server, run_cli
from tests.support.zoo import TIGHT_FLAGS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not current_platform.is_cpu(), reason="needs vLLM's CPU build"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
_TOLERANCE = TOLERANCES["float32"]
_FLAGS = ["--dtype", "float32", *TIGHT_FLAGS]
_ENDS = ["embed_tokens", "wte", "lm_head"]


def assert_like_mlx(logprobs, folder):
    """`logprobs` are those of each token after the first."""
    rows, places = mlx_logprobs(folder), (range(len(TOKENS) - 1), TOKENS[1:])
    gap = (torch.as_tensor(logprobs) - rows["adapted"][places]).abs().max()
    print(f"largest gap to MLX for {folder.name}: {gap:.2g}")
    assert gap <= _TOLERANCE, folder.name
    assert (rows["adapted"] - rows["base"])[places].abs().max() > 20 * _TOLERANCE, folder.name


def assert_served_like_mlx(server, folders):
    """All at once, and beside the base model."""

    def score(name):
        choice = server.complete(name, TOKENS, echo=True, max_tokens=1)["choices"][0]
        return choice["logprobs"]["token_logprobs"][1 : len(TOKENS)]

    _, *served = concurrently(score, [["base"], *([folder.name] for folder in folders)])
    for logprobs, folder in zip(served, folders, strict=True):
        assert_like_mlx(logprobs, folder)


def logprobs_in_peft(model, folder):
    reference = Reference(model, [folder], 0)
    reference.adapt([folder], NO_OPTIONS)
    return reference.logprobs(TOKENS)[range(len(TOKENS) - 1), TOKENS[1:]]


def problems_of_verify(server, model, name, source):
    flags = ["--source", source, "--url", server.url, "--model", model, "--json"]
    return json.loads(run_cli("verify", name, *flags, env=ONE_PROCESS).stdout)["problems"]


def test_what_mlx_lm_trained_answers_as_in_mlx(tmp_path):
    """The head is tied, and the attention has biases, which DoRA must not scale."""
    model = save_tiny_model("qwen2", tmp_path / "model", tie_word_embeddings=True)
    # The padding token's row starts as zeros, and MLX's DoRA would divide by its length.
    retrain(model)
    published = as_published(model, tmp_path / "published")
    keys = ["model.embed_tokens", "self_attn.v_proj"]
    folders = [tmp_path / name for name in ("lora", "dora", "ends", "dora-ends")]
    lora, dora, ends, dora_ends = folders
    run_mlx(
        [
            job(published, lora, iters=5, num_layers=1, rank=8, scale=20.0, dropout=0.1),
            job(published, dora, "dora", iters=5),
            job(published, ends, iters=5, keys=keys),
            job(published, dora_ends, "dora", iters=5, keys=keys),
        ]
    )
    assert (lora / "0000004_adapters.safetensors").is_file()
    flags = [model, "--served-model-name", "base", "--lora-modules", f"lora={lora}", *_FLAGS]
    with Server(flags, ONE_PROCESS) as server:
        client = Client(server.url)
        for folder in folders[1:]:
            client.add_adapter(folder.name, folder)
        assert_served_like_mlx(server, folders)
        for folder in folders:
            client.export_adapter(folder.name, exported := tmp_path / f"{folder.name}-export")
            assert_like_mlx(logprobs_in_peft(model, exported), folder)
        assert problems_of_verify(server, model, "ends", ends) == []
        assert problems_of_verify(server, model, "dora-ends", dora_ends) == []
        assert "more than rounding" in problems_of_verify(server, model, "dora", dora_ends)[0]


@pytest.mark.wide
@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_experts_and_routers_are_served_as_in_mlx(tmp_path, model_type):
    """MLX-LM adapts both by default."""
    changes = next(each.changes for each in FAMILIES if each.model_type == model_type)
    # MLX-LM's Mixtral derives the size of a head.
    changes = changes | {"num_attention_heads": 2, "num_key_value_heads": 1}
    changes |= {"rope_parameters": dict(YARN)} if model_type == "gpt_oss" else {}
    model = save_tiny_model(model_type, tmp_path / "model", **changes)
    run_mlx([job(as_published(model, tmp_path / "published"), folder := tmp_path / "all", iters=5)])
    flags = [model, "--served-model-name", "base", "--lora-modules", f"all={folder}", *_FLAGS]
    with Server(flags, ONE_PROCESS) as server:
        assert_served_like_mlx(server, [folder])
        # `verify` also chats, and vLLM writes gpt-oss's chats in tokens that a tiny model lacks.
        if model_type != "gpt_oss":
            assert problems_of_verify(server, model, "all", folder) == []


@pytest.mark.wide
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_layer_of_a_listed_model_is_read_as_mlx_applies_it(tmp_path, model_type):
    """It needs no engine, since the other tests compare the server with PEFT."""
    model = save_miniature(model_type, tmp_path / "model")
    base, published = describe(model), as_published(model, tmp_path / "published")
    text = base.checkpoint.config.get_text_config()
    base = replace(base, vocabulary=text.vocab_size, embedding_width=text.hidden_size)
    # MLX-LM has no DoRA for experts.
    kinds = ["lora"] if base.checkpoint.experts else ["lora", "dora"]
    ends = [] if model_type in UNSURE_OF_TIE else _ENDS
    run_mlx([job(published, tmp_path / kind, kind, ends=ends) for kind in kinds])
    for kind in kinds:
        exported = as_peft(tmp_path / kind, base, tmp_path / f"{kind}-export")
        assert_like_mlx(logprobs_in_peft(model, exported), tmp_path / kind)
