"""`verify` compares digests on any layout of attention."""

import transformers

from adapter_commons.identity.options import NO_OPTIONS
from adapter_commons.store.files import digest_of
from adapter_server.kinds import read_adapter
from adapter_server.trust.digests import digest_problems
from tests.support.models import CONTEXT, VOCAB, WIDTH, describe, save_tiny_model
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
