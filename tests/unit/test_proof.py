"""Miniatures, what the table vouches for, and vLLM's log. No engine runs here."""

import json
import logging
from pathlib import Path

import pytest
import torch
import transformers

from adapter_commons.errors import AdapterError, StartupError
from adapter_commons.identity.checkpoint import LinearShape
from adapter_server.bridge import engine_log
from adapter_server.bridge.frontend.proving.prove import key_of
from adapter_server.bridge.frontend.startup.defaults import describe_base_model
from adapter_server.bridge.frontend.startup.flags import parse_serve_flags
from adapter_server.bridge.frontend.startup.model import load_model_config
from adapter_server.kinds import read_adapter
from adapter_server.proof import table
from adapter_server.proof.comparison import Answer, widest_gap
from adapter_server.proof.miniature import Design, Miniature, shallow_copy
from adapter_server.proof.shrinking import CONTEXT, TRAINED_LENGTH, WINDOW, Bounds, shrink
from adapter_server.proof.subjects import BASE, Maker, What
from adapter_server.proof.switches import switches
from adapter_server.proof.verdict import Outcome
from adapter_server.trust.model_check import with_every_kind
from adapter_server.trust.peft_referee import through_peft
from lora_bridge.fit import check_modules
from sweep import page
from sweep.architectures import architectures, settings_of
from tests.support.models import TINY_BASE

LLAMA_3_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_hidden_layers": 80,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0}
    | {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192},
    "eos_token_id": [128001, 128008],
    "rms_norm_eps": 1e-5,
}


def design_of(name, settings, context=32768, ranks=1):
    model_class = getattr(transformers, name)
    small, context = shrink(settings, model_class.config_class, Bounds(context, ranks))
    return Design(model_class, small, context, torch.float32)


def test_a_miniature_keeps_heads_and_ratios_and_loses_size():
    design = design_of("LlamaForCausalLM", LLAMA_3_70B, ranks=4)
    config = design.config
    assert (config.head_dim, config.num_attention_heads, config.num_key_value_heads) == (128, 32, 4)
    assert (config.num_hidden_layers, config.vocab_size, design.context) == (2, 512, CONTEXT)
    assert design.settings["rope_scaling"]["original_max_position_embeddings"] == TRAINED_LENGTH
    assert config.max_position_embeddings == 16 * TRAINED_LENGTH
    assert design_of("LlamaForCausalLM", LLAMA_3_70B, context=4096).context == TRAINED_LENGTH


def test_a_config_that_was_cut_below_its_trained_length_has_room_for_the_context():
    cut = LLAMA_3_70B | {"max_position_embeddings": 512}
    design = design_of("LlamaForCausalLM", cut, context=512)
    assert design.config.max_position_embeddings == design.context == TRAINED_LENGTH


def test_a_miniature_has_each_kind_of_layer_and_only_the_windows_that_fill():
    config = design_of("Gemma3ForCausalLM", {"sliding_window_pattern": 6}).config
    assert config.layer_types == ["sliding_attention"] * 5 + ["full_attention"]
    assert config.sliding_window == WINDOW
    assert design_of("MistralForCausalLM", {}, context=2048).config.sliding_window == 4096
    deepseek = design_of("DeepseekV3ForCausalLM", {}).config
    assert deepseek.num_hidden_layers == deepseek.first_k_dense_replace + 1
    assert (deepseek.n_routed_experts, deepseek.kv_lora_rank) == (8, 512)


@pytest.mark.parametrize("name", sorted(architectures().values()))
def test_every_default_config_has_a_small_miniature(name):
    config_class = getattr(transformers, name).config_class
    config = design_of(name, config_class().to_diff_dict()).config.get_text_config()
    assert config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0) <= 15
    assert config.vocab_size < 576


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    settings = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    design = design_of("Qwen3MoeForCausalLM", settings | {"tie_word_embeddings": True})
    return Miniature(design, tmp_path_factory.mktemp("mixture"))


@torch.no_grad()
def test_the_references_of_a_start_give_pefts_answers(mixture, tmp_path):
    model, tokens = mixture.model, range(20, 60)
    assert all(weight.std() > 0 for weight in model.parameters())
    experts = {n: LinearShape(1, 1, 1) for n, w in model.named_parameters() if w.ndim == 3}
    maker, plain = Maker(model, tmp_path, 4, 5), BASE.adapt(model)(tokens)
    for subject in (
        maker.lora(What.LORA, mixture.linear_layers),
        maker.lora(What.DORA, mixture.linear_layers),
        maker.lora(What.ENDS, mixture.ends),
        maker.experts(experts),
        maker.soft_prompt(),
        maker.prefix(TINY_BASE.cache_shape),
    ):
        theirs = through_peft(subject, mixture)
        assert theirs.peft_failure is None
        ours, pefts = (s.adapt(shallow_copy(model))(tokens)[-40:] for s in (subject, theirs))
        assert (ours - pefts).abs().max() < 1e-4 < 0.2 < (ours - plain).abs().max(), subject.what


@torch.no_grad()
def test_rounding_passes_and_a_fault_in_one_stretch_does_not(mixture):
    exact, rounded = BASE.adapt(mixture.model), BASE.adapt(mixture.loaded(torch.bfloat16))
    tokens = list(range(20, 120))
    rows = rounded(tokens[:-1]).float().log_softmax(-1)

    def gap(rows, allowance):
        logprobs = [{at: float(row[at]) for at in range(4)} for row in rows]
        return widest_gap([Answer(tokens, 9, logprobs, is_alone=False)], exact, allowance)

    assert gap(rows, rounded).excess < 1 < gap(rows, None).excess
    for wrong in (1, torch.nan):
        found = gap(torch.cat([rows[:-9], rows[-9:] + wrong]), rounded)
        assert found.excess > 1 and found.where == "generating in a mixed batch"


def test_the_table_vouches_only_for_switches_that_it_has_seen():
    def vouched(dtype="bfloat16", **changes):
        found = switches(design_of("LlamaForCausalLM", LLAMA_3_70B | changes))
        return table.shipped().vouches("LlamaForCausalLM", dtype, found)

    assert vouched() and vouched(tie_word_embeddings=True) and not vouched().remedy
    assert not vouched("float16")
    for change in (
        {"sliding_window": 4096},
        {"hidden_act": "relu"},
        {"new_switch": True},
        {"head_dim": 96},
        {"intermediate_size": 1000},
    ):
        assert not vouched(**change), change


def test_the_table_is_whole_and_the_docs_are_made_from_it():
    shipped = table.shipped()
    assert shipped.cases.keys() == set(architectures().values())
    assert len(page.serving_a_lora(shipped)) >= 75
    for cases in shipped.cases.values():
        causes = [c.verdict.cause for c in cases if c.verdict.outcome is not Outcome.EXACT]
        assert all(cause and "\n" not in cause for cause in causes)
    assert page.page_with(shipped) == page.PAGE.read_text(), "run: make sweep"


def test_a_verdict_holds_only_for_the_flags_that_change_the_arithmetic(tiny_llama):
    def setting(*flags):
        return with_every_kind(parse_serve_flags([tiny_llama, *flags]))

    usual = key_of(setting())
    harmless = (
        "--served-model-name",
        "x",
        "--max-num-seqs",
        "3",
        "--max-loras",
        "2",
        "--seed",
        "1",
    )
    assert not setting(*harmless).unusual and key_of(setting(*harmless)) == usual
    for flags in (
        ["--dtype", "float16"],
        ["--tensor-parallel-size", "2"],
        ["--model-impl", "transformers"],
        ["--compilation-config", '{"custom_ops": ["none"]}'],
        ["--hf-overrides", '{"rms_norm_eps": 0.1}'],
        ["--no-enable-lora"],
        ["--cpu-kernels", "lora"],
    ):
        assert key_of(setting(*flags)) != usual, flags
    assert setting("--cpu-kernels", "off").for_miniature(Path(), Path()).cpu_kernels == "off"


def test_what_a_quantised_models_miniature_lacks_is_named(tiny_llama):
    packed = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
    flags = [tiny_llama, "--hf-overrides", json.dumps(packed), "--kv-cache-dtype", "fp8"]
    setting = with_every_kind(parse_serve_flags(flags))
    assert "quantization_config" not in setting.design.settings
    assert setting.left_out == (
        "the quantised weights and their kernels (fp8)",
        "the quantised KV cache (fp8)",
    )


def test_vllms_warnings_reach_the_user_unless_they_are_known_to_be_harmless(
    tiny_llama, monkeypatch
):
    shown = []
    with_every_kind(parse_serve_flags([tiny_llama, "--log-level", "ERROR"]))
    monkeypatch.setattr(engine_log.logger, "warning", lambda line, text: shown.append(line % text))
    theirs = logging.getLogger("vllm.model_executor.layers.anything")
    theirs.warning("Triton is not installed.")
    theirs.warning("This may\nlose %s.", "accuracy")
    with engine_log.without_warnings():
        theirs.warning("A miniature's warning.")
    assert shown == ["vLLM: This may lose accuracy."]


def test_a_failed_start_is_refused_with_its_first_cause():
    refused = pytest.raises(StartupError, match="failed with KeyError: 'first'")
    with refused, engine_log.explaining_failures():
        engine_log.note_failure(KeyError("first"))
        engine_log.note_failure(RuntimeError("the engine's process has ended"))
        raise RuntimeError("see above")
    assert not engine_log.note_failure(KeyError("later"))


def test_a_layer_that_vllm_bypasses_is_refused_with_the_true_cause():
    wanted = {"model.layers.0.self_attn.kv_b_proj": LinearShape(1, 1)}
    with pytest.raises(AdapterError, match=r"latent attention .* exclude_modules=\['kv_b_proj'\]"):
        check_modules(wanted, {})


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_scaling": _YARN},
        {"rope_parameters": _YARN},
        {"rope_scaling": None},
        {"rope_theta": 5e5},
    ],
)
def test_the_served_model_and_its_miniature_read_overrides_alike(tmp_path, overrides):
    saved = LLAMA_3_70B | {"model_type": "llama", "architectures": ["LLaMAForCausalLM"]}
    saved["rope_theta"] = 1e6 if "rope_theta" in overrides else 5e5
    (tmp_path / "config.json").write_text(json.dumps(saved))
    flags = [str(tmp_path), "--hf-overrides", json.dumps(overrides)]
    setting = with_every_kind(parse_serve_flags(flags))
    served, small = setting.config.hf_config.rope_parameters, setting.design.config.rope_parameters
    kind = (
        "llama3" if "rope_theta" in overrides else "yarn" if any(overrides.values()) else "default"
    )
    assert [(rope["rope_type"], rope["rope_theta"]) for rope in (served, small)] == [
        (kind, 5e5)
    ] * 2


def test_a_flat_config_of_a_model_with_images_keeps_its_switches():
    flat = {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4}
    flat |= {"rms_norm_eps": 1e-6, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
    text = design_of("Qwen2_5_VLForConditionalGeneration", flat).config.text_config
    assert (text.rms_norm_eps, text.rope_parameters["mrope_section"]) == (1e-6, [16, 24, 24])
    assert (text.hidden_size, text.num_attention_heads) == (1792, 14)


def test_the_table_does_not_vouch_without_a_key_that_vllm_needs():
    settings, name = settings_of("DeepseekV3ForCausalLM", {}), "DeepseekV3ForCausalLM"
    assert table.shipped().vouches(name, "float32", switches(design_of(name, settings)))
    del settings["scoring_func"]
    assert not table.shipped().vouches(name, "float32", switches(design_of(name, settings)))


def test_the_schedulers_sizes_do_not_outgrow_the_miniature(tiny_llama, tmp_path):
    flags = [tiny_llama, "--long-prefill-token-threshold", "300", "--max-num-active-seqs", "32"]
    args = with_every_kind(parse_serve_flags(flags)).for_miniature(tmp_path, tmp_path)
    assert (args.long_prefill_token_threshold, args.max_num_active_seqs) == (0, None)


def test_a_prefix_on_latent_attention_is_refused_with_the_true_cause(llama_zoo, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(settings_of("DeepseekV3ForCausalLM", {})))
    args = parse_serve_flags([str(tmp_path)])
    base = describe_base_model(args, load_model_config(args))
    with pytest.raises(AdapterError, match=r"^latent attention .* use a soft prompt$"):
        read_adapter(llama_zoo.prompts["prefix"], base)
