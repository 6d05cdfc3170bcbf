"""sentence-transformers must answer the same from an export as from the folder that was added."""

import peft
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from adapter_commons.identity.options import Options
from adapter_server.kinds import read_adapter
from tests.support.embedders import Embedders
from tests.unit.test_embedders import TEXTS, digests, saved  # noqa: F401 (a fixture)
from tests.unit.test_export import exported

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PAIRS = [(TEXTS[0], TEXTS[1]), ("why", "because")]
OPTIONS = {
    "bare": {"pooling": "mean", "normalize": False},
    "tokens": {"label_names": ["relevant"]},
    "labels": {"problem_type": "single_label_classification"},
}


@pytest.fixture(scope="module")
def sources(saved, tmp_path_factory):  # noqa: F811
    more = Embedders(saved.model, tmp_path_factory.mktemp("more"))
    more.folders |= saved.folders | {"bare": saved.folder / "bare"}
    task = {"task_type": "FEATURE_EXTRACTION", "target_modules": ["q_proj", "down_proj"]}
    ranks = {"r": 2, "rank_pattern": {"down_proj": 4}, "use_dora": True}
    more.add("dora", config=peft.LoraConfig(**task, **ranks))
    more.add("table", config=peft.LoraConfig(**task, modules_to_save=["embed_tokens"]))
    more.add("ia3", config=peft.IA3Config(**task, feedforward_modules=["down_proj"]))
    more.add("dot", similarity_fn_name="dot")
    more.add_reranker("labels", by_tokens=False, labels=3)
    return more


@pytest.fixture(scope="module")
def exports(sources, tmp_path_factory):
    return exported(sources.model, sources.folders, tmp_path_factory.mktemp("exports"), OPTIONS)


@pytest.mark.parametrize("name", ["last", "dense", "dora", "table", "ia3"])
def test_an_embedder_gives_the_same_vectors(sources, exports, name):
    model = SentenceTransformer(str(exports[name]), device="cpu")
    for prompt in (None, "document"):
        actual = model.encode(TEXTS, prompt_name=prompt, batch_size=1, convert_to_tensor=True)
        torch.testing.assert_close(actual, sources.vectors(name, TEXTS, prompt_name=prompt))


@pytest.mark.parametrize("name", ["tokens", "head"])
def test_a_reranker_gives_the_same_scores(sources, exports, name):
    model = CrossEncoder(str(exports[name]), device="cpu")
    actual = model.predict(PAIRS, batch_size=1, convert_to_tensor=True)
    torch.testing.assert_close(actual, sources.scores(name, PAIRS))


def test_a_bare_folder_gets_the_pooling_of_its_options(saved, exports):  # noqa: F811
    tokens = transformers.AutoTokenizer.from_pretrained(saved.model)(TEXTS[1])["input_ids"]
    model = SentenceTransformer(str(exports["bare"]), device="cpu")
    actual = model.encode(TEXTS[1], convert_to_tensor=True)
    torch.testing.assert_close(actual, saved.hidden_states("bare", tokens).mean(0))


@pytest.mark.parametrize("name", ["last", "dense", "dot", "tokens", "head", "labels", "bare"])
def test_an_export_adds_back_as_the_same_adapter(sources, exports, tiny_base, name):
    options = Options(**OPTIONS.get(name, {}))
    before = read_adapter(sources.folders[name], tiny_base, options=options)
    after = read_adapter(exports[name], tiny_base)
    assert [part.config for part in after.stored] == [part.config for part in before.stored]
    assert (digests(after), after.warnings) == (digests(before), ())
