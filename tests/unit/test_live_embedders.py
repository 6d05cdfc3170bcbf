"""What `Client` sends of an embedder or a reranker, saved or in memory."""

import peft
import pytest

from adapter_commons.errors import AdapterError, RequestError
from adapter_commons.identity.options import Options
from adapter_server.kinds import read_adapter
from tests.support.embedders import PROMPTS, Embedders, sentence_model
from tests.unit.test_named_adapters import digests, uploaded


@pytest.fixture
def saved(tiny_llama, tmp_path_factory):
    return Embedders(tiny_llama, tmp_path_factory.mktemp("saved"))


def lora():
    return peft.LoraConfig(
        task_type="FEATURE_EXTRACTION", target_modules=["q_proj"], init_lora_weights=False
    )


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("name", ["embedder", "by tokens", "by head"])
def test_an_upload_gives_what_the_folder_does(saved, tiny_base, tmp_path, name, is_live):
    if name == "embedder":
        folder = saved.add(name, "mean", dense=24, length=40, prompts=PROMPTS, truncate_dim=16)
    else:
        folder = saved.add_reranker(name, by_tokens=name == "by tokens", max_length=40)
    sent = read_adapter(uploaded(saved.reference(name) if is_live else folder, tmp_path), tiny_base)
    assert digests(sent) == digests(read_adapter(folder, tiny_base))


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_active_adapter_is_sent_with_the_modules(tiny_llama, tiny_base, tmp_path, is_wrapped):
    model = sentence_model(tiny_llama, "mean", dense=24)
    if is_wrapped:
        owner = model[0].model = peft.get_peft_model(model[0].model, lora())
        owner.add_adapter("other", lora())
    else:
        owner = model[0].model
        model.add_adapter(lora())
        model.add_adapter(lora(), "other")
    owner.set_adapter("other")
    sent = read_adapter(uploaded(model, tmp_path), tiny_base)
    assert [stage.type for stage in sent.beside[0].pooling.stages] == ["Dense", "Normalize"]
    weights = peft.load_peft_weights(str(tmp_path), device="cpu")
    active = [each for key, each in owner.named_parameters() if ".other." in key]
    assert sorted(each.tolist() for each in weights.values()) == sorted(e.tolist() for e in active)


def test_a_bare_peft_model_needs_its_pooling(saved, tiny_base, tmp_path):
    folder, options = saved.add_bare("bare"), Options(pooling="mean")
    sent = uploaded(saved.reference("bare"), tmp_path)
    with pytest.raises(AdapterError, match="add it with pooling=lasttoken"):
        read_adapter(sent, tiny_base)
    found, expected = (read_adapter(each, tiny_base, options=options) for each in (sent, folder))
    assert digests(found) == digests(expected)


def test_a_model_that_would_lose_a_part_is_refused(tiny_llama, tmp_path):
    model = sentence_model(tiny_llama)
    with pytest.raises(RequestError, match="has no PEFT adapter; train one after its add_adapter"):
        uploaded(model, tmp_path)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(RequestError, match=r"train after SentenceTransformer\.add_adapter"):
        uploaded(wrapped, tmp_path)


def test_an_adapter_below_its_modules_is_not_sent_without_them(saved, tmp_path):
    folder = saved.add("nested")
    (folder / "named").mkdir()
    for file in list(folder.glob("adapter_*")):
        file.rename(folder / "named" / file.name)
    with pytest.raises(AdapterError, match="lies in 'named'; move that subfolder's files up"):
        uploaded(folder, tmp_path)
