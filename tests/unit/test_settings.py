"""Flags, YAML and defaults, through vLLM's real parser but with no engine."""

from types import SimpleNamespace

import pytest
from vllm.platforms import current_platform

from adapter_commons.errors import AdapterError, StartupError
from adapter_commons.identity.adapter import Adapter, Kind
from adapter_server.bridge.frontend.startup import defaults
from adapter_server.bridge.frontend.startup.flags import parse_serve_flags, parse_settings
from adapter_server.bridge.frontend.startup.model import (
    load_model_config,
    why_embeddings_cannot_run,
)
from adapter_server.startup import preflight
from adapter_server.startup.entries import NamedSource
from tests.support.models import CONTEXT, TINY_BASE, save_tiny_model
from tests.support.server import ROOT

SOURCES = [NamedSource("a", "x,y"), NamedSource("b", "z=1")]


def parse_yaml(tmp_path, text, *flags, encoding="utf-8"):
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    return parse_serve_flags([*flags, f"--config={tmp_path / 'c.yaml'}"])


def test_repeated_flags_add_up_and_the_json_form_works():
    args = parse_serve_flags(
        ["m", "--lora-modules", "a=x,y", "--lora-modules", '{"name": "b", "path": "z=1"}']
    )
    assert args.lora_modules == SOURCES
    assert (args.model, args.host) == ("m", "127.0.0.1")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "adapters",
    [
        "prompt-adapters:\r\n  a: x,y\r\n  b: z=1",
        "prompt_adapters:\n  - a=x,y\n  - b = z=1",
        "prompt-adapters:\n  - a: x,y\n  - {name: b, path: z=1}",
    ],
)
def test_yaml_as_people_write_it(tmp_path, adapters, encoding):
    text = f"model: m\nenable_lora: false\nenforce-eager: no\nlora-modules:\n{adapters}\n"
    args = parse_yaml(tmp_path, text, encoding=encoding)
    assert (args.model, args.enable_lora, args.enforce_eager) == ("m", False, False)
    assert (args.prompt_adapters, args.lora_modules) == (SOURCES, [])


def test_yaml_keeps_names_and_keys_as_typed(tmp_path):
    text = (
        "model: m\nadmin-key: 0123\ngpu-memory-utilization: 0.50\nlora-modules: {no: 1.10, 007: x}"
    )
    args = parse_yaml(tmp_path, text)
    assert args.lora_modules == [NamedSource("no", "1.10"), NamedSource("007", "x")]
    assert (args.admin_key, args.gpu_memory_utilization) == ("0123", 0.5)


def test_the_command_line_wins_over_the_file(tmp_path):
    text = "model: m\nport: 1\nseed: 3\nspeculative-config: {method: ngram}\nlora-modules: [a=x]"
    args = parse_yaml(tmp_path, text, "other", "--port", "2")
    assert (args.model, args.port, args.seed) == ("other", 2, 3)
    assert args.speculative_config == {"method": "ngram"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no base model"),
        ("model: m\nmax-lora: 3", "'max-lora' is not a setting; did you mean 'max-loras'"),
        ("prompt-adapters:\n  a: x\n  a: y", "'a' is given twice"),
        ("model: m\n\tport: 1", "line 2"),
        ("- model", "`flag: value` lines"),
    ],
)
def test_bad_yaml_is_explained(tmp_path, text, words):
    with pytest.raises(StartupError, match=words):
        parse_yaml(tmp_path, text)


@pytest.mark.parametrize("file", ["cpu.yaml", "gpu.yaml"])
def test_example_configs_name_adapters_that_exist(file):
    args = parse_serve_flags(["--config", str(ROOT / "configs" / file)])
    sources = [ROOT / given.source for given in args.prompt_adapters + args.lora_modules]
    assert [source.is_dir() for source in sources] == [True, True]


@pytest.mark.parametrize(
    "flags",
    [
        "--decode-context-parallel-size 2",
        "--prefill-context-parallel-size 2",
        "--pipeline-parallel-size 2",
        "--api-server-count 2",
        "--headless",
        "--lora-target-modules lm_head",
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(flags):
    with pytest.raises(StartupError, match=f"^{flags.split()[0]}.* is not supported"):
        parse_serve_flags(["m", *flags.split()])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"store": "s3://bucket/a"}, "only together"),
        ({"store": "folder", "catalog": "postgresql://me:hunter2@db/a"}, "only together"),
        ({"store": "postgresql://me:hunter2@db/a"}, "does not start with s3://"),
        ({"store": "s3://me:hunter2@bucket"}, "AWS_"),
        ({"catalog": "mysql://me:hunter2@db/a"}, "does not start with postgresql://"),
        ({"adapter_roots": ["s3://bucket/a/../b"]}, "no plain bucket URL"),
    ],
)
def test_a_wrong_shared_store_is_refused_without_showing_its_password(settings, words):
    with pytest.raises(StartupError, match=words) as error:
        parse_settings("m", settings)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--runner", "pooling"], "causal language model"),
    ],
)
def test_a_model_that_cannot_run_from_embeddings_is_refused(tiny_llama, flags, words):
    with pytest.raises(StartupError, match=words):
        load_model_config(parse_serve_flags([tiny_llama, *flags]))


_FACTORS = {"short_factor": [1.0] * 32, "long_factor": [3.0] * 32}


@pytest.mark.parametrize(
    ("rope", "works"),
    [
        ({"rope_type": "dynamic"}, CONTEXT),
        ({"rope_type": "longrope", "original_max_position_embeddings": 128, **_FACTORS}, 128),
    ],
)
def test_the_context_ends_where_the_rotary_angles_would_change(tmp_path, rope, works):
    rope = {"factor": 4.0, "rope_theta": 10000.0, **rope}
    model = save_tiny_model("llama", tmp_path, rope_parameters=rope)
    with pytest.raises(StartupError, match=f"use --max-model-len {works}$"):
        load_model_config(parse_serve_flags([model, "--max-model-len", str(works + 1)]))
    for flags in ([], ["--max-model-len", str(works)]):
        assert load_model_config(parse_serve_flags([model, *flags])).max_model_len == works


@pytest.fixture(scope="module")
def settle(tiny_llama):
    config = load_model_config(parse_serve_flags([tiny_llama]))

    def settle(*flags, tokens=(), ranks=(), prefixes=()):
        adapters = [Adapter("", Kind.SOFT_PROMPT, "", 0, count) for count in tokens]
        adapters += [Adapter("", Kind.PREFIX, "", 0, count) for count in prefixes]
        adapters += [Adapter("", Kind.LORA, "", 0, rank=rank) for rank in ranks]
        args = parse_serve_flags([tiny_llama, *flags])
        limits = defaults.choose_limits(args, config, TINY_BASE, adapters)
        return limits, defaults.engine_flags(args, config, limits)

    return settle


def test_slots_fit_ordinary_adapters_and_those_at_start_up(settle):
    limits, flags = settle()
    assert (limits.soft_prompt_tokens, flags.max_lora_rank, flags.enable_lora) == (256, 64, True)
    limits, flags = settle(tokens=[20, 300], ranks=[100])
    assert (limits.soft_prompt_tokens, flags.max_lora_rank) == (300, 128)


def test_lora_waits_for_its_flag_where_it_could_get_in_the_way(settle):
    speculate = ("--speculative-config", '{"method": "ngram"}')
    assert "--enable-lora" in settle(*speculate)[0].rooms[Kind.LORA].off
    assert settle(*speculate, ranks=[8])[1].enable_lora
    assert "--no-enable-lora" in settle("--no-enable-lora", ranks=[8])[0].rooms[Kind.LORA].off


def test_the_ranks_share_the_memory_for_loras(settle, monkeypatch):
    # A LoRA of rank 64 on this model is reckoned at 1,179,648 bytes.
    monkeypatch.setattr(defaults, "free_memory", lambda: 4 * 1_179_648 * 80)
    assert settle("--max-loras", "4")[1].max_cpu_loras == 80
    assert settle("--max-loras", "4", "-tp", "4", "-dp", "2")[1].max_cpu_loras == 10


def test_lora_is_refused_on_experts_with_data_parallelism(tmp_path):
    args = parse_serve_flags([save_tiny_model("mixtral", tmp_path), "-dp", "2", "--enable-lora"])
    limits = defaults.choose_limits(args, load_model_config(args), TINY_BASE, [])
    assert "--data-parallel-size on a mixture of experts" in limits.rooms[Kind.LORA].off


@pytest.mark.parametrize(
    "name", ["Inkling2ForConditionalGeneration", "LongcatFlashNgramForCausalLM"]
)
def test_a_model_that_needs_token_ids_gets_the_real_reason(name):
    config = SimpleNamespace(architecture=name, hf_text_config=None)
    assert why_embeddings_cannot_run(config).startswith("needs token ids")


def test_a_cpu_whose_runner_takes_no_embeddings_gets_the_real_reason(monkeypatch):
    name = "uses_standalone_cpu_model_runner"
    monkeypatch.setattr(type(current_platform), name, lambda: True, raising=False)
    with pytest.raises(StartupError, match="install triton-cpu"):
        parse_serve_flags(["m"])


def test_prefixes_are_on_when_asked_for_or_needed(settle):
    assert "--enable-prefix-adapters" in settle()[0].rooms[Kind.PREFIX].off
    for limits, flags in (settle("--enable-prefix-adapters"), settle(prefixes=[2000])):
        assert (limits.rooms[Kind.PREFIX].off, limits.soft_prompt_tokens) == (None, 256)
        assert flags.kv_transfer_config.kv_connector == "PrefixConnector"
    with pytest.raises(StartupError, match="do not work with --kv-offloading-size"):
        settle("--enable-prefix-adapters", "--kv-offloading-size", "1")


@pytest.mark.skipif(not current_platform.is_cpu(), reason="needs vLLM's CPU build")
def test_cpu_defaults_yield_to_flags(settle):
    flags = settle()[1]
    assert flags.block_size == 32
    assert 0 < flags.kv_cache_memory_bytes <= 2**31
    flags = settle("--block-size", "64", "--gpu-memory-utilization", "0.3")[1]
    assert (flags.block_size, flags.kv_cache_memory_bytes) == (64, None)


def test_cpu_kernels_are_chosen_in_yaml_and_python_and_only_on_a_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(type(current_platform), "is_cpu", lambda _: True)
    assert parse_yaml(tmp_path, "model: m\ncpu-kernels: off").cpu_kernels == "off"
    assert parse_settings("m", {"cpu_kernels": "lora"}).cpu_kernels == "lora"
    monkeypatch.setattr(type(current_platform), "is_cpu", lambda _: False)
    monkeypatch.setattr(type(current_platform), "is_cuda_alike", lambda _: True)
    assert parse_serve_flags(["m"]).cpu_kernels == "all"
    with pytest.raises(StartupError, match="--cpu-kernels is only for a CPU"):
        parse_serve_flags(["m", "--cpu-kernels", "off"])


def test_a_worker_that_would_ignore_adapters_is_refused(settle):
    with pytest.raises(StartupError, match="would not apply adapters"):
        settle("--worker-cls", "vllm.v1.worker.gpu_worker.Worker")


@pytest.mark.parametrize("names", [["a", "a"], ["base"]])
def test_a_name_is_given_once(llama_zoo, tmp_path, names):
    sources = [NamedSource(name, str(llama_zoo.prompts["short"])) for name in names]
    with pytest.raises(AdapterError, match="has that name"):
        preflight.measure(sources, TINY_BASE, tmp_path, 2**20)
