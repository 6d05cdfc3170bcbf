"""`verify` compares digests on any layout of attention, and on any machine."""

import peft
import torch
import transformers

from adapter_commons.identity.options import NO_OPTIONS
from adapter_commons.store.files import digest_of
from adapter_server.kinds import read_adapter
from adapter_server.trust.digests import digest_problems
from tests.support.models import CONTEXT, VOCAB, WIDTH, describe, save_tiny_model
from tests.support.saved import GROWN, lora
from tests.support.zoo import Zoo

CARD = {"id": "base", "embedding_width": WIDTH, "dtype": "float32", "max_model_len": CONTEXT}


def assert_gives_a_verdict(folder, model):
    served = [digest_of(read_adapter(folder, describe(model)))]
    assert digest_problems(served, [folder], NO_OPTIONS, CARD, model) == []
    (problem,) = digest_problems(["0" * 64], [folder], NO_OPTIONS, CARD, model)
    assert "the digests differ" in problem


def test_heads_that_differ_by_layer(tmp_path):
    changes = {"global_head_dim": 128, "hidden_size_per_layer_input": 0}
    model = save_tiny_model("gemma4_text", tmp_path / "model", **changes)
    assert_gives_a_verdict(Zoo(model, tmp_path).save_lora("a", target_modules=["q_proj"]), model)


def test_a_model_without_attention(tmp_path):
    config = transformers.MambaConfig(vocab_size=VOCAB, hidden_size=WIDTH, num_hidden_layers=1)
    transformers.MambaForCausalLM(config).save_pretrained(model := str(tmp_path / "model"))
    assert_gives_a_verdict(Zoo(model, tmp_path).save_lora("a", target_modules=["x_proj"]), model)


def test_a_prefix(llama_zoo):
    assert_gives_a_verdict(llama_zoo.prompts["prefix"], llama_zoo.model)


def problems_on_another_machine(monkeypatch, model, added, source):
    """There a matrix product has other last bits, as it has with another number of threads."""
    served = list(map(digest_of, read_adapter(added, describe(model)).stored))
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "__matmul__", lambda a, b: a.matmul(b) * (1 + 2**-22))
        return digest_problems(served, [source], NO_OPTIONS, CARD, model)


def test_a_multitask_prompt_passes_on_another_machine(tiny_llama, tmp_path, monkeypatch):
    config = peft.MultitaskPromptTuningConfig(num_virtual_tokens=9, num_ranks=2)
    folder = Zoo(tiny_llama, tmp_path).add("a", config, noise=0.3)
    assert problems_on_another_machine(monkeypatch, tiny_llama, folder, folder) == []


def test_a_lora_on_added_tokens_passes_on_another_machine(tiny_llama, tmp_path, monkeypatch):
    zoo = Zoo(tiny_llama, tmp_path)
    own, other = (zoo.add(name, lora("embed_tokens", "lm_head"), size=GROWN) for name in "ab")
    assert problems_on_another_machine(monkeypatch, tiny_llama, own, own) == []
    (problem,) = problems_on_another_machine(monkeypatch, tiny_llama, own, other)
    assert "the digests differ" in problem
