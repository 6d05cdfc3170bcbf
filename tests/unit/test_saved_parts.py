"""What the readers make of tables, heads and scales, and of folders that other tools wrote."""

import dataclasses
import json
import shutil

import peft
import pytest
import torch

from adapter_commons.errors import AdapterError
from adapter_commons.identity.adapter import Kind
from adapter_commons.sources.peft_keys import KNOWN_KEYS
from adapter_commons.sources.peft_layout import CONFIG_FILE
from adapter_commons.store.files import Store, digest_of
from adapter_server.kinds import KINDS, read_adapter
from lora_bridge.table.table import Table
from tests.support.folders import edit_config, edit_tensors, rename_keys, tensors_of
from tests.support.models import VOCAB, describe, save_tiny_model, with_own_head
from tests.support.saved import GROWN, NEW_IDS, SHRUNK, lora
from tests.support.zoo import Zoo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def zoo(parts_zoo):
    return parts_zoo


@pytest.fixture
def copy_of(zoo, llama_zoo, tmp_path):
    return lambda name: shutil.copytree((llama_zoo.loras | zoo.loras)[name], tmp_path / name)


def refusal(folder, base):
    with pytest.raises(AdapterError) as error:
        read_adapter(folder, base)
    return str(error.value)


def test_what_is_stored_reads_again_as_itself(zoo, tiny_base, tmp_path):
    store = Store(tmp_path)
    for folder in zoo.loras.values():
        for part in read_adapter(folder, tiny_base).stored:
            with store.put(part) as stored:
                again = read_adapter(store.path(stored.digest), tiny_base)
            assert (digest_of(again), again.kind) == (stored.digest, part.kind)


def test_only_the_rows_that_differ_are_kept_when_they_are_few(zoo, tiny_base):
    def table(name):
        part = read_adapter(zoo.loras[name], tiny_base).stored[-1]
        return part.kind, Table.from_tensors(part.tensors)

    kind, found = table("head-rows")
    assert (kind, found.embedding, found.head.ids.tolist()) == (Kind.TOKEN_ROWS, None, [*range(40)])
    kind, found = table("new-tokens")
    assert (found.embedding.ids.tolist(), found.head.ids.tolist()) == ([7, *NEW_IDS], NEW_IDS)
    assert table("shrunk") == (Kind.TOKEN_ROWS, Table(SHRUNK))
    kind, found = table("grown")
    assert (kind, found.head.ids, len(found.head.values)) == (Kind.EMBEDDING, None, GROWN)


def test_new_rows_that_were_not_saved_are_refused(copy_of, tiny_base):
    folder = copy_of("new-tokens")
    edit_tensors(folder, {key: None for key in tensors_of(folder) if "lm_head" in key})
    assert "save_embedding_layers=True" in refusal(folder, tiny_base)


def test_trained_tokens_alone_suffice_for_a_tied_model(tmp_path):
    model = save_tiny_model("qwen3", tmp_path / "tied")
    zoo = Zoo(model, tmp_path)
    folder = zoo.add("tokens", lora(trainable_token_indices=NEW_IDS), size=GROWN)
    whole = read_adapter(folder, describe(model)).stored[-1]
    copies = [key for key in tensors_of(folder) if "lm_head" in key or "base_layer" in key]
    edit_tensors(folder, dict.fromkeys(copies))
    assert digest_of(read_adapter(folder, describe(model)).stored[-1]) == digest_of(whole)
    both = lora(trainable_token_indices=NEW_IDS, modules_to_save=["lm_head"])
    assert "PEFT itself cannot load" in refusal(zoo.add("both", both, size=GROWN), describe(model))


def test_a_head_that_only_the_config_ties(tmp_path):
    model = with_own_head(save_tiny_model("qwen3", tmp_path / "merged"))
    zoo, base = Zoo(model, tmp_path), describe(model)
    ends = read_adapter(zoo.add("ends", lora("embed_tokens", "lm_head")), base)
    assert [part.kind for part in ends.stored] == [Kind.LORA]
    unclear = (
        zoo.add("shrunk", lora(), size=SHRUNK),
        zoo.add("t", lora(trainable_token_indices=[7])),
    )
    for folder in unclear:
        assert "set tie_word_embeddings to false" in refusal(folder, base)


@pytest.mark.parametrize(
    "changes",
    [
        {"head.ids": torch.tensor([VOCAB + 9.0, *NEW_IDS[1:]])},
        {"head.ids": None, "head.rows": None},
        {"embedding.rows": torch.ones(5, 3)},
        {"vocabulary": torch.tensor([torch.nan])},
        {"head.shift": torch.ones(3)},
        {"other": torch.ones(3)},
    ],
)
def test_a_stored_table_is_checked_like_any_source(zoo, tiny_base, tmp_path, changes):
    store = Store(tmp_path)
    with store.put(read_adapter(zoo.loras["new-tokens"], tiny_base).stored[-1]) as stored:
        edit_tensors(store.path(stored.digest), changes)
        assert "does not fit" in refusal(store.path(stored.digest), tiny_base)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"task_type": "SEQ_2_SEQ_LM"}, "is taken for CAUSAL_LM"),
        (
            {"modules_to_save": ["classifier", "score"]},
            "'classifier', 'score', which the model lacks",
        ),
        ({"lora_alpha": 0}, "it changes nothing"),
        ({"use_future": True, "idle": False}, "sets 'use_future', which this server does not know"),
    ],
)
def test_a_harmless_config_is_served_with_a_warning(copy_of, tiny_base, changes, words):
    folder = copy_of("qv")
    assert read_adapter(folder, tiny_base).warnings == ()
    edit_config(folder, **changes)
    (warning,) = read_adapter(folder, tiny_base).warnings
    assert words in warning


def test_an_untrained_lora_gets_a_warning(tiny_llama, tiny_base, tmp_path):
    folder = Zoo(tiny_llama, tmp_path).add("new", lora(), noise=0)
    assert "it changes nothing" in read_adapter(folder, tiny_base).warnings[0]


def test_every_key_of_the_served_types_is_known():
    types = [name for kind in KINDS.values() for name in kind.readers if name.isupper()]
    configs = [peft.PEFT_TYPE_TO_CONFIG_MAPPING[name] for name in types]
    assert {field.name for config in configs for field in dataclasses.fields(config)} <= KNOWN_KEYS


def test_tinkers_name_for_the_head(tiny_llama, tiny_base, tmp_path):
    folder = Zoo(tiny_llama, tmp_path).add("head", lora("lm_head", "q_proj"))
    clean = digest_of(read_adapter(folder, tiny_base))
    edit_tensors(folder, {key: None for key in tensors_of(folder) if "lora_" not in key})
    rename_keys(folder, "lm_head", "model.unembed_tokens")
    edit_config(folder, target_modules="all-linear")
    assert digest_of(read_adapter(folder, tiny_base)) == clean


def test_a_refusal_names_the_format_or_the_cause(copy_of, tiny_base, tmp_path):
    folder = copy_of("qv")
    edit_tensors(folder, dict.fromkeys(list(tensors_of(folder))[:1], torch.empty(0)))
    assert "ZeRO-3" in refusal(folder, tiny_base)
    (folder / CONFIG_FILE).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0")
    assert f"{CONFIG_FILE} is a Git LFS pointer" in refusal(folder, tiny_base)
    (prefix := tmp_path / "chatglm").mkdir()
    (prefix / "config.json").write_text(json.dumps({"model_type": "chatglm", "pre_seq_len": 128}))
    assert "ChatGLM" in refusal(prefix, tiny_base)


def test_a_refusal_lists_all_its_reasons(copy_of, tiny_base):
    folder = copy_of("qv")
    edit_config(folder, use_qalora=True, layer_replication=[[0, 1]], modules_to_save=["o_proj"])
    (folder / "chat_template.jinja").write_text("{% if %}")
    for words in ("use_qalora", "layer_replication", "o_proj' whole", "not valid Jinja"):
        assert words in refusal(folder, tiny_base)


def test_an_adapter_for_a_wider_model_names_that_model_first(tiny_base, tmp_path):
    zoo = Zoo(save_tiny_model("llama", tmp_path / "wider", hidden_size=256), tmp_path)
    for folder in (zoo.save_lora("lora"), zoo.save_prompt("soft", 3), zoo.add_table("table")):
        assert refusal(folder, tiny_base).startswith("its config names the base model 'wider'")
