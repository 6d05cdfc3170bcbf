"""PEFT must answer the same from an adapter's stored form as from the folder that it saved."""

import peft
import pytest
import torch

from adapter_commons.identity.options import Options
from adapter_commons.store.files import Store
from adapter_server.kinds import read_adapter
from lora_bridge.lora.merge import merge
from tests.support.models import describe, load_model, save_tiny_model
from tests.support.parity import random_tokens
from tests.support.types import zoo_of_every_type

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PROMPT = random_tokens("conversions", 60)


@pytest.fixture(scope="module", params=["llama", "qwen3"], ids=["untied", "tied"])
def zoo(request, tmp_path_factory):
    if request.param == "llama":
        return request.getfixturevalue("types_zoo")
    folder = tmp_path_factory.mktemp("types")
    return zoo_of_every_type(save_tiny_model(request.param, folder / "tiny"), folder)


def test_every_type_answers_the_same_from_the_store(zoo, tmp_path):
    store, base, gaps = Store(tmp_path), describe(zoo.model), {}
    for name, folder in (zoo.prompts | zoo.loras).items():
        canonical = read_adapter(folder, base, options=Options(**zoo.options[name]))
        assert canonical.warnings == (), name
        with store.put(canonical) as adapter:
            stored = store.path(adapter.digest)
            with store.put(read_adapter(stored, base)) as again:
                assert again.digest == adapter.digest, name
        model = peft.PeftModel.from_pretrained(load_model(zoo.model), stored)
        with torch.no_grad():
            actual = model(input_ids=torch.tensor([PROMPT])).logits[0, -len(PROMPT) :]
        expected = zoo.logprobs(name, PROMPT)
        assert (expected - zoo.logprobs("base", PROMPT)).abs().max() > 0.05, name
        gaps[name] = float((actual.log_softmax(-1) - expected).abs().max())
    assert max(gaps.values()) < 1e-3, gaps


def test_a_merge_is_the_weighted_sum_of_the_updates(zoo, tmp_path):
    base, weights = describe(zoo.model), {"loha": 0.7, "pissa": -0.3, "rank-64": 2.0}
    parts = [(read_adapter(zoo.loras[name], base), weight) for name, weight in weights.items()]
    store, original = Store(tmp_path), load_model(zoo.model).state_dict()

    def updates(folder):
        model = peft.PeftModel.from_pretrained(load_model(zoo.model), folder).merge_and_unload()
        return {key: value - original[key] for key, value in model.state_dict().items()}

    with store.put(merge(parts, base, 2**30)) as merged:
        actual = updates(store.path(merged.digest))
    assert merged.rank == 9 + 8 + 64
    terms = {name: updates(zoo.loras[name]) for name in weights}
    for key, update in actual.items():
        expected = sum(weight * terms[name][key] for name, weight in weights.items())
        torch.testing.assert_close(update, expected, atol=1e-5, rtol=0)
