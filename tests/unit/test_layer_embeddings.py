"""What is refused on the models with per-layer embeddings, and what is read in another form."""

import json
import shutil
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from vllm import SamplingParams

from adapter_commons.errors import RequestError
from adapter_commons.identity.adapter import Adapter, Kind, Selection
from adapter_commons.identity.callers import ANONYMOUS
from adapter_commons.store.files import digest_of
from adapter_server.bridge.frontend.generation.request import stamped, with_ids_for_embeds
from adapter_server.bridge.frontend.startup.defaults import describe_base_model
from adapter_server.bridge.frontend.startup.flags import parse_serve_flags
from adapter_server.bridge.frontend.startup.model import load_model_config
from adapter_server.kinds import read_adapter
from tests.support.families import PER_LAYER
from tests.support.folders import edit_tensors
from tests.support.models import VOCAB, WIDTH, save_tiny_model
from tests.support.saved import lora
from tests.support.zoo import Zoo
from tests.unit.test_check import check as check

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small-gemma")
    model = save_tiny_model("gemma4_text", folder / "model", global_head_dim=128, **PER_LAYER)
    return Zoo(model, folder)


@pytest.fixture(scope="module")
def base(zoo):
    args = parse_serve_flags([zoo.model, "--dtype", "float32"])
    return describe_base_model(args, load_model_config(args))


def test_what_peft_cannot_run_or_does_not_save_is_refused(check, zoo, base):
    def said(folder):
        code, out = check(folder, "--json", model=zoo.model)
        assert code == 1
        return json.loads(out)["error"]

    zoo.add_prompt("soft", 4)
    with pytest.raises(RuntimeError, match="without providing `input_ids`"):
        zoo.logprobs("soft", [5, 6])
    assert "PEFT cannot run a soft prompt on it" in said(zoo.prompts["soft"])
    grown = zoo.add("grown", lora(modules_to_save=["embed_tokens", "lm_head"]), size=VOCAB + 4)
    assert "embed_tokens_per_layer PEFT would draw at random" in said(grown)
    assert "it changes embed_tokens_per_layer" in said(
        zoo.add("own", lora("embed_tokens_per_layer"))
    )
    with pytest.raises(RequestError, match="per-layer embeddings, which prompt_embeds lacks"):
        with_ids_for_embeds({"prompt_embeds": torch.ones(2, WIDTH)}, base)


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_factors_of_keys_that_a_layer_no_longer_has_are_ignored(zoo, base, tmp_path, value):
    """Transformers once built them in the layers that share another's, and trainers saved them."""
    plain = zoo.add("plain", lora("q_proj", "k_proj"))
    older, module = shutil.copytree(plain, tmp_path / "older"), "model.layers.3.self_attn.k_proj"
    factors = {"A": torch.ones(4, WIDTH), "B": torch.full((256, 4), value)}
    edit_tensors(
        older, {f"base_model.model.{module}.lora_{n}.weight": t for n, t in factors.items()}
    )
    read = read_adapter(older, base)
    assert digest_of(read) == digest_of(read_adapter(plain, base))
    assert any("those factors are ignored" in warning for warning in read.warnings) == bool(value)


def test_a_prefix_is_stored_without_the_layers_that_share_another_cache(zoo, base, tmp_path):
    prefix = read_adapter(zoo.add_prefix("prefix", 5), base)
    assert prefix.config["num_layers"] == 2
    zoo.prompts["cut"] = peft_folder = tmp_path / "cut"
    peft.PrefixTuningConfig(**prefix.config).save_pretrained(peft_folder)
    shutil.copy(zoo.prompts["prefix"] / "adapter_model.safetensors", peft_folder)
    edit_tensors(peft_folder, prefix.tensors)
    assert zoo.logprobs("cut", [5, 6, 7]).equal(zoo.logprobs("prefix", [5, 6, 7]))
    assert digest_of(read_adapter(peft_folder, base)) == digest_of(prefix)


def test_an_adapter_of_gemma_3n_takes_no_marks_of_images(base):
    model = SimpleNamespace(hf_config=transformers.Gemma3nConfig(), max_model_len=64)
    config = SimpleNamespace(model_config=model, kv_transfer_config=None)
    adapted = Selection((Adapter("a", Kind.LORA, "LORA", 1),))

    def send(token, selection):
        prompt = {"type": "token", "prompt_token_ids": [5, token]}
        return stamped(prompt, SamplingParams(), selection, ANONYMOUS, base, config)[0]

    assert send(262143, adapted)["cache_salt"] != send(262144, Selection())["cache_salt"]
    with pytest.raises(RequestError, match="neither those inputs nor their marks"):
        send(262144, adapted)
