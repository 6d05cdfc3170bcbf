"""What a trainer saved beside an adapter, and what changes its answers, is used or is named."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from adapter_commons.errors import AdapterError
from adapter_commons.identity.classes import Classes
from adapter_commons.identity.options import Options
from adapter_commons.sources.peft_layout import hash_files
from adapter_server.kinds import read_adapter
from adapter_server.releases.fingerprint import fingerprint_of
from tests.support.classifiers import Classifiers
from tests.support.folders import edit_config
from tests.support.saved import lora
from tests.support.trainers import save_swift_arguments, save_value_head

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def folder(llama_zoo, tmp_path):
    return shutil.copytree(llama_zoo.loras["qv"], tmp_path / "adapter")


@pytest.fixture
def guard(tiny_llama, tmp_path):
    return Classifiers(tiny_llama, tmp_path).add("guard", lora())


@pytest.fixture
def read(tiny_base):
    return lambda folder, **options: read_adapter(folder, tiny_base, options=Options(**options))


def save_config(model, folder, **changes):
    transformers.AutoConfig.from_pretrained(model, **changes).save_pretrained(folder)


def save_padding(model, folder):
    transformers.AutoTokenizer.from_pretrained(model, pad_token="</s>").save_pretrained(folder)


def test_the_saved_tokenizers_padding_wins_over_the_base_models(read, guard, tiny_llama):
    assert read(guard).beside[0].classes.pad_token_id == 0
    save_padding(tiny_llama, guard)
    assert read(guard).beside[0].classes.pad_token_id == 2
    for in_config, used in ((0, 2), (7, 7)):
        save_config(tiny_llama, guard, pad_token_id=in_config)
        assert (adapter := read(guard)).beside[0].classes.pad_token_id == used
        assert f"pads with token {in_config} and its tokenizer with 2" in adapter.warnings[0]


def test_a_config_gives_the_classes_unless_an_option_does(read, guard, tiny_llama):
    save_config(tiny_llama, guard)
    assert read(guard).beside[0].classes.label_names == ("LABEL_0", "LABEL_1", "LABEL_2")
    labels = {2: "c", 0: "a", 1: "b"}
    save_config(tiny_llama, guard, id2label=labels, problem_type="regression", pad_token_id=7)
    assert read(guard).beside[0].classes == Classes(("a", "b", "c"), "regression", 7)
    given = {"label_names": ("x", "y", "z"), "problem_type": "multi_label_classification"}
    assert read(guard, **given).beside[0].classes == Classes(**given, pad_token_id=7)
    save_config(tiny_llama, guard, id2label={0: "a", 1: "b"})
    with pytest.raises(AdapterError, match=r"3 labels, but config\.json has 2"):
        read(guard)
    assert read(guard, **given).beside[0].classes.label_names == given["label_names"]


def test_a_fingerprint_changes_only_with_what_is_served(read, guard, tiny_llama, tiny_base):
    def fingerprint():
        return fingerprint_of(guard, Options(), read(guard), tiny_base)

    save_config(tiny_llama, guard)
    assert fingerprint() == hash_files(guard)
    save_padding(tiny_llama, guard)
    assert (padded := fingerprint()) != hash_files(guard)
    save_config(tiny_llama, guard, id2label=dict(enumerate("abc")))
    assert fingerprint() != padded


def test_a_value_head_follows_the_option_or_the_log_or_is_asked_about(read, folder):
    with pytest.raises(AdapterError, match="only adapters with a value_head"):
        read(folder, value_head="reward")
    save_value_head(folder)
    with pytest.raises(AdapterError, match=r"value_head=reward.*value_head=ignore"):
        read(folder)
    save_value_head(folder, {"loss": 0.7, "grad_norm": 1.0, "step": 1})
    assert read(folder).beside[0].classes == Classes(("LABEL_0",))
    assert (policy := read(folder, value_head="ignore")).beside == policy.warnings == ()
    save_value_head(folder, {"loss": 0.7, "reward": 1.0, "step": 1})
    assert (policy := read(folder)).beside == ()
    assert "that of PPO" in policy.warnings[0]
    assert read(folder, value_head="reward").beside[0].classes
    save_file({"v_head.summary.weight": torch.ones(2, 128)}, folder / "value_head.safetensors")
    with pytest.raises(AdapterError, match="not one row"):
        read(folder, value_head="reward")


@pytest.mark.parametrize(
    ("template", "content"),
    [
        (None, lambda text: text),
        (
            "\n{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}",
            lambda text: [{"type": "text", "text": text}],
        ),
    ],
    ids=["the base model's", "its own, which takes parts"],
)
def test_a_system_prompt_is_the_default_of_chats(read, folder, tiny_base, template, content):
    system = "Say \"é\" \\n\n%} {{ 1 }} '\N{SNOWMAN}\U0001f642'"
    save_swift_arguments(folder, system=system, template_backend="jinja")
    if template:
        (folder / "chat_template.jinja").write_text(template)
    adapter, render = read(folder), tiny_base.checkpoint.tokenizer.apply_chat_template
    chat = [{"role": "user", "content": content("Hi")}]
    trained, other = ([{"role": "system", "content": content(s)}, *chat] for s in (system, "No."))
    for sent, meant in ((chat, trained), (other, other)):
        served = render(sent, chat_template=adapter.chat_templates["default"], tokenize=False)
        assert served == render(meant, chat_template=template, tokenize=False)
    assert adapter.warnings == ()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"template": "qwen2_5"}, "its own template 'qwen2_5'"),
        ({"use_chat_template": False}, "without a chat template"),
        ({"template_backend": "jinja", "response_prefix": "<think>"}, "answers with '<think>'"),
    ],
)
def test_what_ms_swift_did_to_chats_is_named(read, folder, changes, words):
    save_swift_arguments(folder, **changes)
    (warning,) = read(folder).warnings
    assert words in warning


def test_a_system_prompt_that_the_template_refuses_is_named(read, folder):
    save_swift_arguments(folder, system="Be brief.")
    template = "{{ raise_exception('no') if messages[0].role == 'system' else messages }}"
    (folder / "chat_template.jinja").write_text(template)
    assert (adapter := read(folder)).chat_templates == {"default": template}
    assert "system prompt 'Be brief.', but the chat template takes none" in adapter.warnings[0]


def test_another_scripts_arguments_are_harmless(read, folder):
    (folder / "args.json").write_text('{"system": "linux", "lr": 1')
    assert (adapter := read(folder)).warnings == () and not adapter.chat_templates


def test_every_generation_setting_is_applied_named_or_without_effect(read, folder):
    named = {"num_beams": 2, "top_h": 0.5, "epsilon_cutoff": 0.1, "eta_cutoff": 0.1, "max_time": 9}
    named |= {"forced_eos_token_id": 0, "max_length": 9, "token_healing": True, "newer_key": 1}
    named |= {"exponential_decay_length_penalty": [1, 2], "begin_suppress_tokens": [0]}
    file = folder / "generation_config.json"
    for key, value in named.items():
        file.write_text(json.dumps({key: value}))
        assert read(folder).warnings == (
            f"generation_config.json sets '{key}', which the server does not apply",
        )
    idle = transformers.GenerationConfig._get_default_generation_params()
    applied = {"stop_strings": ["a"], "suppress_tokens": [0], "bad_words_ids": [[5]]}
    file.write_text(json.dumps(idle | applied | {"max_new_tokens": 9}))
    assert (adapter := read(folder)).warnings == ()
    assert adapter.beside[0].config["generation"].items() >= applied.items()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"bad_words_ids": [[5, 6]]}, "none that begins in the prompt"),
        ({"stop_strings": ["a"], "min_new_tokens": 3}, "before min_new_tokens"),
        ({"stop_strings": ["</s>\n", "<s>"]}, r"'</s>\n' have a special token"),
    ],
)
def test_a_rule_that_applies_only_in_part_is_named(read, folder, settings, words):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    (warning,) = read(folder).warnings
    assert words in warning


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"suppress_tokens": [320]}, "bans token 320"),
        ({"bad_words_ids": [[5, at] for at in range(129)]}, "more than the engine has room for"),
        ({"stop_strings": [""]}, "'stop_strings"),
    ],
)
def test_a_rule_that_the_engine_cannot_take_is_refused(read, folder, settings, words):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    with pytest.raises(AdapterError, match=words):
        read(folder)


def test_a_config_that_computes_otherwise_than_the_base_model_is_named(read, folder, tiny_llama):
    save_config(tiny_llama, folder, use_cache=False)
    assert read(folder).warnings == ()
    older = {"rope_theta": 10000.0, "rope_scaling": {"type": "linear", "factor": 4.0}}
    (folder / "config.json").write_text(json.dumps(older))
    (warning,) = read(folder).warnings
    assert "config.json sets 'rope_type' otherwise than the base model" in warning


def test_options_that_may_change_the_answers_are_refused(read, folder):
    edit_config(folder, peft_version="0.23.0.dev0@abc", unsloth_fixed=True, use_future=False)
    assert read(folder).warnings == ()
    edit_config(folder, use_future=True)
    with pytest.raises(AdapterError, match=r"'use_future'.*PEFT '0\.23.*merge_and_unload"):
        read(folder)
    edit_config(folder, use_future=False, peft_version=None, invocation_string="<|judge|>")
    with pytest.raises(AdapterError, match=r"invocation_string.*alora_invocation_tokens"):
        read(folder)


def test_a_lora_on_a_head_that_was_not_saved_is_refused_for_that(read, tiny_llama, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_llama)
    peft.get_peft_model(model, lora("q_proj", "score")).save_pretrained(tmp_path)
    with pytest.raises(AdapterError, match="did not save the random head"):
        read(tmp_path)
