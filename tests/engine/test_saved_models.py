"""Added tokens, heads and scales on other architectures, over two ranks, and as TRL writes them."""

import json
import os
import shutil
import subprocess
import sys

import peft
import pytest
import transformers
from vllm.platforms import current_platform

from adapter_server import LLM, SamplingParams
from lora_bridge.lora.vectors import NORM_MODELS
from tests.support.models import save_tiny_model, with_own_head
from tests.support.parity import assert_parity
from tests.support.releases import RIGS
from tests.support.rigs import VERSIONS, rig_environment
from tests.support.saved import GROWN, assert_saved_parts, give_biases, lora, saved_zoo
from tests.support.server import ONE_PROCESS, ROOT, SMALL_CACHE, Server
from tests.support.zoo import NGRAM, TIGHT_FLAGS, Zoo

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not current_platform.is_cpu(), reason="needs vLLM's CPU build"),
]
_FLAGS = ["--dtype", "float32", *TIGHT_FLAGS]
_OWN_HEAD_SIZE = {"phi3": {"num_attention_heads": 2}, "phi": {"num_attention_heads": 2}}


def model_of(architecture, folder, **changes):
    changes |= _OWN_HEAD_SIZE.get(architecture, {})
    return give_biases(save_tiny_model(architecture, folder / "model", **changes))


@pytest.mark.wide
def test_a_head_that_only_the_config_ties(tmp_path):
    zoo = Zoo(with_own_head(model_of("qwen3", tmp_path)), tmp_path)
    zoo.add("ends", lora("embed_tokens", "lm_head"))
    zoo.add("dora-ends", lora("embed_tokens", "lm_head", use_dora=True))
    zoo.add("head", lora(modules_to_save=["lm_head"]))
    zoo.add_table("table")
    with Server([*zoo.flags(), *_FLAGS], ONE_PROCESS) as server:
        assert_parity(server, zoo, [*zoo.loras, "base"])


@pytest.mark.wide
def test_over_two_ranks(tmp_path):
    """They share the one key-value head, and a row-parallel layer has a bias."""
    model = model_of("llama", tmp_path, attention_bias=True, mlp_bias=True, num_key_value_heads=1)
    zoo = saved_zoo(model, tmp_path)
    flags = [*zoo.flags(), *_FLAGS, "--tensor-parallel-size", 2]
    with Server(flags, {"VLLM_CPU_OMP_THREADS_BIND": "0|1"}) as server:
        assert_saved_parts(server, zoo)


@pytest.mark.wide
@pytest.mark.parametrize("architecture", sorted(set(NORM_MODELS) - {"llama"}))
def test_every_model_whose_norms_are_served(tmp_path, architecture):
    """Gemma 2 scales its embedding and caps its logits. Phi has a bias on its norms and head."""
    zoo = saved_zoo(model_of(architecture, tmp_path), tmp_path)
    drafts = NGRAM if architecture == "mistral" else []
    with Server([*zoo.flags(), *_FLAGS, *drafts], ONE_PROCESS) as server:
        assert_saved_parts(server, zoo)


@pytest.mark.wide
@pytest.mark.parametrize("architecture", ["gemma2", "phi"])
def test_on_the_newest_release(tmp_path, architecture):
    zoo = saved_zoo(model_of(architecture, tmp_path), tmp_path, every=architecture == "phi")
    with Server([*zoo.flags(), *_FLAGS], rig_environment(VERSIONS[-1]) | ONE_PROCESS) as server:
        assert_saved_parts(server, zoo, brief=True)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("architecture", "embedding"), [("gpt2", "wte"), ("bloom", "word_embeddings")]
)
def test_embeddings_of_other_names_and_fused_attention(tmp_path, architecture, embedding):
    zoo = Zoo(save_tiny_model(architecture, tmp_path / "model"), tmp_path)
    fused = "c_attn" if architecture == "gpt2" else "query_key_value"
    zoo.add("grown", lora(fused, modules_to_save=[embedding, "lm_head"]), size=GROWN)
    zoo.add("table", lora(fused, modules_to_save=[embedding]))
    zoo.add("ends", lora(embedding, "lm_head"))
    zoo.add("pissa", lora(fused, init_lora_weights="pissa"))
    zoo.add("olora", lora(fused, init_lora_weights="olora"))
    zoo.add("biases", lora(fused, bias="lora_only"))
    zoo.add("ia3", peft.IA3Config(), noise=0.5)
    zoo.add("vera", peft.VeraConfig(r=8, target_modules=[fused]), noise=0.3)
    with Server([*zoo.flags(), *_FLAGS], ONE_PROCESS) as server:
        assert_parity(server, zoo, [*zoo.loras, "base"], echo=True)


def test_what_trl_wrote_answers_as_its_trainer(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<300>"], special_tokens=True)
    tokenizer.save_pretrained(model)
    script, packages = ROOT / "tests/support/trl_training.py", RIGS / "trl/site-packages"
    env = os.environ | {"PYTHONPATH": str(packages), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-P", script, model, tmp_path], env=env, check=True)
    answers = json.loads((tmp_path / "answers.json").read_text())
    folders = [f"{name}={tmp_path / name}" for name in answers]
    cases = [(name, answer) for name in answers for answer in answers[name]]
    settings = {"dtype": "float32", "kv_cache_memory_bytes": SMALL_CACHE[1]}
    rewards = json.loads((tmp_path / "rewards.json").read_text())
    with LLM(model, lora_modules=folders, **settings) as llm:
        llm.add_adapter("reward", tmp_path / "reward")
        scored = llm.classify([chat for chat, _ in rewards], adapter="reward")
        assert [each.logits[0] for each in scored] == pytest.approx(
            [r for _, r in rewards], abs=1e-3
        )
        outputs = llm.chat(
            [answer["messages"] for _, answer in cases],
            SamplingParams(temperature=0, max_tokens=24, logprobs=0),
            adapter=[name for name, _ in cases],
        )
        assert llm.get_tokenizer("new-tokens").eos_token == "<|over|>"
    for (_, answer), output in zip(cases, outputs, strict=True):
        (choice,) = output.outputs
        assert output.prompt_token_ids == answer["prompt_token_ids"]
        assert (list(choice.token_ids), choice.text) == (answer["token_ids"], answer["text"])
        assert (choice.finish_reason, choice.text.strip()) == ("stop", "Yes.")
        scores = [
            each[t].logprob for each, t in zip(choice.logprobs, choice.token_ids, strict=True)
        ]
        assert scores == pytest.approx(answer["logprobs"], abs=1e-3)
