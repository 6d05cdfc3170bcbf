"""Which activated LoRAs are read, and where one starts."""

import copy
import random

import peft
import pytest
import torch
from peft.tuners.lora.variants import calculate_alora_offsets

from adapter_commons.catalog.rows import as_row, from_row
from adapter_commons.errors import AdapterError
from adapter_commons.identity.invocation import start_in
from adapter_commons.identity.options import Options
from adapter_commons.store.files import Store, digest_of
from adapter_server.kinds import read_adapter
from tests.support.activated import INVOCATION, activated
from tests.support.classifiers import Classifiers
from tests.support.experts import save_per_expert
from tests.support.folders import edit_config
from tests.support.models import describe, save_tiny_model
from tests.support.saved import GROWN, give_biases
from tests.support.zoo import Zoo
from tests.unit.test_export import exported

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def zoo(tiny_llama, tmp_path):
    return Zoo(tiny_llama, tmp_path / "saved")


def test_the_start_is_pefts():
    rng, ids = random.Random(0), (0, 1, 65536, 65537, 55296)
    for _ in range(500):
        prompt, tokens = (rng.choices(ids, k=rng.randint(1, most)) for most in (12, 3))
        configs = {"default": activated(tokens)}
        (offset,) = calculate_alora_offsets(configs, "default", torch.tensor([prompt]))
        assert start_in(prompt, tokens) == (offset and len(prompt) - offset)


def test_what_is_stored_keeps_its_invocation(zoo, tiny_base, tmp_path):
    folder, store, digests = zoo.add("a", activated()), Store(tmp_path), set()
    for tokens in (INVOCATION, [4], []):
        edit_config(folder, alora_invocation_tokens=tokens)
        with store.put(read_adapter(folder, tiny_base)) as stored:
            assert digest_of(read_adapter(store.path(stored.digest), tiny_base)) == stored.digest
        assert from_row(as_row(stored)).invocation == tuple(tokens)
        digests.add(stored.digest)
    assert len(digests) == 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target_modules": ["lm_head"], "lora_bias": True}, "own rows or a bias"),
        ({"modules_to_save": ["input_layernorm"]}, "acts before the invocation too"),
        ({"init_lora_weights": "pissa"}, "with pissa"),
        ({"invocation": [4, 320]}, "has token 320"),
    ],
)
def test_parts_that_do_not_wait_for_the_invocation_are_refused(zoo, tiny_base, options, words):
    with pytest.raises(AdapterError, match=words):
        read_adapter(zoo.add("a", activated(**options)), tiny_base)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"task_type": None}, "PEFT never switches it on"),
        ({"task_type": "SEQ_2_SEQ_LM"}, "PEFT never switches it on"),
        ({"use_dora": True}, "with DoRA"),
        ({"target_parameters": ["mlp.up_proj.weight"]}, "with target_parameters"),
        ({"alora_invocation_tokens": "<guard>"}, "alora_invocation_tokens"),
        ({"alora_invocation_tokens": [4, -1]}, "alora_invocation_tokens"),
        ({"invocation_string": "<guard>"}, "older `alora` package"),
    ],
)
def test_configs_that_are_refused(zoo, tiny_base, changes, words):
    edit_config(folder := zoo.add("a", activated()), **changes)
    with pytest.raises(AdapterError, match=words):
        read_adapter(folder, tiny_base)


def test_one_on_the_embedding_is_refused(zoo, tiny_base):
    folder = zoo.add("a", peft.LoraConfig(target_modules=["q_proj", "embed_tokens"]))
    edit_config(folder, alora_invocation_tokens=INVOCATION)
    with pytest.raises(AdapterError, match="on embed_tokens"):
        read_adapter(folder, tiny_base)


def test_one_on_experts_in_the_older_layout_is_refused(tmp_path):
    model = save_tiny_model("qwen3_moe", tmp_path / "model")
    folder = save_per_expert(Zoo(model, tmp_path), "a")
    edit_config(folder, alora_invocation_tokens=INVOCATION)
    with pytest.raises(AdapterError, match="on experts"):
        read_adapter(folder, describe(model))


def test_one_that_would_not_generate_is_refused(zoo, tiny_base, tmp_path):
    classifier = Classifiers(zoo.model, tmp_path).add("c", activated())
    for folder, options in [(classifier, {}), (zoo.add("a", activated()), {"pooling": "mean"})]:
        with pytest.raises(AdapterError, match="those only generate"):
            read_adapter(folder, tiny_base, options=Options(**options))


def test_peft_answers_the_same_from_an_export(tmp_path):
    model = give_biases(save_tiny_model("qwen2", tmp_path / "model", tie_word_embeddings=True))
    zoo = Zoo(model, tmp_path / "saved")
    zoo.add("head", activated(target_modules=["q_proj", "lm_head"]))
    zoo.add("biased", activated(target_modules=["q_proj"], lora_bias=True))
    zoo.add("tokens", activated(trainable_token_indices=[4, 30]))
    zoo.add(
        "grown", activated([4, GROWN - 1], modules_to_save=["embed_tokens", "lm_head"]), size=GROWN
    )
    for name, folder in exported(model, zoo.loras, tmp_path, model_type="qwen2").items():
        base, tokens = copy.deepcopy(zoo._base), [30, 31, 32, *INVOCATION, 33]
        if name in zoo.sizes:
            base.resize_token_embeddings(GROWN, mean_resizing=False)
            tokens += [4, GROWN - 1, 34]
        with torch.no_grad():
            found = peft.PeftModel.from_pretrained(base, folder)(torch.tensor([tokens])).logits[0]
        assert (found.log_softmax(-1) - zoo.logprobs(name, tokens)).abs().max() < 1e-3, name
        assert read_adapter(folder, describe(model)).invocation
