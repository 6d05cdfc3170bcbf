"""PEFT must answer the same from an export as from the folder that the adapter came from."""

import asyncio
import copy
import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers

from adapter_commons.identity.callers import ADMIN, Caller
from adapter_commons.identity.keys import Key
from adapter_commons.identity.options import Options
from adapter_commons.store.files import digest_of
from adapter_server.kinds import read_adapter
from tests.support.classifiers import Classifiers
from tests.support.experts import add_expert_loras
from tests.support.memory_workers import manager_in_memory
from tests.support.models import describe, save_tiny_model
from tests.support.parity import random_tokens
from tests.support.saved import GROWN, give_biases, lora, saved_zoo
from tests.support.tokenizers import MARKED, beside, with_new_tokens
from tests.support.trainers import reward_of, save_swift_arguments, save_value_head
from tests.support.zoo import Zoo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PROMPT = random_tokens("export", 40)


def exported(model, folders, scratch, options=None, model_type="llama", caller=ADMIN):
    """The folder of each adapter's export."""
    base = replace(describe(model), model_type=model_type)

    async def run():
        async with manager_in_memory(scratch / "store", base) as (manager, _):
            for name, folder in folders.items():
                given = Options(**(options or {}).get(name, {}))
                canonical = read_adapter(folder, base, options=given)
                basis = manager.checker.weights.basis(is_derived=True)
                adapter, holds = await manager.changes.intake.put(canonical, basis)
                with holds:
                    await manager.changes.add_stored(name, adapter)
                await manager.exporter.export(name, scratch / name, None, caller)

    asyncio.run(run())
    return {name: scratch / name for name in folders}


def assert_answers_the_same(zoo, scratch):
    model_type = zoo._base.config.model_type
    folders = exported(zoo.model, zoo.prompts | zoo.loras, scratch, zoo.options, model_type)
    gaps = {}
    for name, folder in folders.items():
        model = copy.deepcopy(zoo._base)
        if name in zoo.sizes:
            model.resize_token_embeddings(zoo.sizes[name], mean_resizing=False)
        model = peft.PeftModel.from_pretrained(model, folder)
        assert type(model) is peft.PeftModelForCausalLM
        prompt = [*PROMPT, zoo.sizes.get(name, 256) - 1, 7]
        with torch.no_grad():
            actual = model(input_ids=torch.tensor([prompt])).logits[0, -len(prompt) :]
        gaps[name] = float((actual.log_softmax(-1) - zoo.logprobs(name, prompt)).abs().max())
        # The server takes it again too.
        read_adapter(folder, replace(describe(zoo.model), model_type=model_type))
    assert {name: gap for name, gap in gaps.items() if not gap < 1e-3} == {}


def test_every_type(types_zoo, tmp_path):
    assert_answers_the_same(types_zoo, tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen2", {"tie_word_embeddings": True}), ("phi", {"num_attention_heads": 2})],
    ids=["tied", "with a bias on the head"],
)
def test_tables_scales_biases_and_norms(family, changes, tmp_path):
    model = give_biases(save_tiny_model(family, tmp_path / "model", **changes))
    zoo = saved_zoo(model, tmp_path / "saved")
    del zoo.prompts["kv"]
    zoo.add_table("table")
    zoo.add("biased-tokens", lora(lora_bias=True, trainable_token_indices=[7, 30]))
    assert_answers_the_same(zoo, tmp_path)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_and_routers(family, tmp_path):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128}
    zoo = Zoo(
        save_tiny_model(family, tmp_path / "model", moe_intermediate_size=64, **sizes),
        tmp_path / "saved",
    )
    add_expert_loras(zoo)
    assert_answers_the_same(zoo, tmp_path)


def test_classifiers(tiny_llama, tmp_path):
    saved = Classifiers(tiny_llama, tmp_path / "saved")
    saved.add("guard", lora())
    saved.add("padded", lora(), size=GROWN)
    saved.add("reward", peft.PromptTuningConfig(num_virtual_tokens=5), labels=1)
    options = {"guard": {"label_names": ["a", "b", "c"]}}
    for name, folder in exported(tiny_llama, saved.folders, tmp_path, options).items():
        model = peft.PeftModel.from_pretrained(saved._base(name), folder).eval()
        actual = model(input_ids=torch.tensor([PROMPT])).logits[0]
        torch.testing.assert_close(actual, saved.logits(name, PROMPT), atol=1e-4, rtol=0)
        assert read_adapter(folder, describe(tiny_llama)).beside[-1].classes
    facts = json.loads((tmp_path / "guard" / "adapter_server.json").read_text())
    assert (facts["model"], facts["label_names"]) == ("guard@1", ["a", "b", "c"])


def test_an_export_adds_back_as_the_same_adapter(tiny_llama, tiny_base, tmp_path):
    heads, zoo = Classifiers(tiny_llama, tmp_path / "saved"), Zoo(tiny_llama, tmp_path / "saved")
    padding = transformers.AutoTokenizer.from_pretrained(tiny_llama, pad_token="</s>")
    padding.save_pretrained(heads.add("guard", lora()))
    zoo.add("plain", lora())
    names = ("reward", "swift", "rules", "no-defaults", "text-only")
    folders = {name: shutil.copytree(zoo.loras["plain"], zoo.folder / name) for name in names}
    save_value_head(folders["reward"])
    save_swift_arguments(folders["swift"], system="Be brief.")
    rules = {"stop_strings": "a", "bad_words_ids": [[5, 6]], "do_sample": True, "temperature": 3}
    (folders["rules"] / "generation_config.json").write_text(json.dumps(rules))
    (folders["no-defaults"] / "generation_config.json").write_text('{"bos_token_id": 1}')
    (folders["text-only"] / "adapter_server.json").write_text('{"is_text_only": true}')
    classes = {"label_names": ["a", "b", "c"], "problem_type": "multi_label_classification"}
    options = {"guard": classes, "reward": {"value_head": "reward"}}
    folders |= heads.folders
    again = exported(tiny_llama, folders, tmp_path, options)
    for name, folder in folders.items():
        before = read_adapter(folder, tiny_base, options=Options(**options.get(name, {})))
        after = read_adapter(again[name], tiny_base)
        assert [*map(digest_of, after.stored)] == [*map(digest_of, before.stored)], name
    assert read_adapter(again["text-only"], tiny_base).is_text_only
    model = peft.PeftModel.from_pretrained(copy.deepcopy(zoo._base), again["reward"])
    expected = reward_of(zoo.reference("plain"), folders["reward"], PROMPT)
    torch.testing.assert_close(reward_of(model, again["reward"], PROMPT), expected)


def test_it_brings_its_base_model_tokenizer_template_and_settings(tiny_llama, tmp_path):
    zoo = Zoo(tiny_llama, tmp_path / "saved")
    zoo.add("grown", lora(modules_to_save=["embed_tokens", "lm_head"]), size=GROWN)
    source = beside(zoo, "grown", "marked", with_new_tokens)
    (source / "generation_config.json").write_text('{"do_sample": true, "top_k": 7}')
    zoo.add("templated", lora())
    (zoo.loras["templated"] / "chat_template.jinja").write_text(MARKED)
    folders = exported(tiny_llama, zoo.loras, tmp_path)

    chat = [{"role": "user", "content": "a\N{SNOWMAN}snow"}]
    own, theirs = map(transformers.AutoTokenizer.from_pretrained, (folders["marked"], source))
    ids = own.apply_chat_template(chat)["input_ids"]
    assert ids == theirs.apply_chat_template(chat)["input_ids"]
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folders["marked"])
    actual = model(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)
    torch.testing.assert_close(actual, zoo.logprobs("marked", ids), atol=1e-3, rtol=0)
    settings = transformers.GenerationConfig.from_pretrained(folders["marked"])
    assert (settings.do_sample, settings.top_k) == (True, 7)
    assert transformers.AutoTokenizer.from_pretrained(folders["templated"]).chat_template == MARKED


def test_a_tenant_does_not_learn_the_path_of_the_base_model(llama_zoo, tmp_path):
    tenant = Caller("k", Key(name="k", prefix="acme/", created_at=0))
    folders = {"acme/a": llama_zoo.loras["qv"]}
    folder = exported(llama_zoo.model, folders, tmp_path, caller=tenant)["acme/a"]
    assert peft.PeftConfig.from_pretrained(folder).base_model_name_or_path == "base"
