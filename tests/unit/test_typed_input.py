"""What a user types is used or refused: in flags, in their JSON and in YAML."""

import json

import pytest

from adapter_commons.errors import StartupError
from adapter_server.bridge.frontend.startup.flags import parse_serve_flags, parse_settings
from adapter_server.cli import main
from adapter_server.startup.entries import NamedSource


@pytest.fixture
def refusal(capsys):
    def refusal(call, *arguments):
        with pytest.raises((SystemExit, StartupError)) as error:
            call(*arguments)
        return f"{capsys.readouterr().err} {error.value}"

    return refusal


@pytest.fixture
def config(tmp_path):
    def config(text, name="c.yaml"):
        (tmp_path / name).write_text(text)
        return f"--config={tmp_path / name}"

    return config


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"activate": False}, "'activate' is no key of an adapter's entry; stage and split with"),
        ({"traffic": {"1": 10}}, "'traffic' is no key"),
        (
            {"label_name": "a,b"},
            "'label_name' is no key of an adapter's entry; did you mean 'label_",
        ),
        ({"path": None}, "'path': Input should be a valid string"),
    ],
)
def test_an_entrys_unknown_key_is_named(refusal, config, extra, words):
    entry = {"path": "runs/a", **extra}
    flag = ["--lora-modules", json.dumps({"name": "a", **entry})]
    assert words in refusal(parse_serve_flags, ["m", *flag])
    for adapters in ({"a": entry}, [{"name": "a", **entry}]):
        file = config(json.dumps({"prompt-adapters": adapters}))
        assert words in refusal(parse_serve_flags, ["m", file])
    assert words in refusal(parse_settings, "m", {"lora_modules": {"a": entry}})


def test_an_entry_says_each_thing_once(refusal, config):
    twice = '{"name": "a", "path": "x", "path": "y"}'
    assert "'path' is given twice" in refusal(parse_serve_flags, ["m", "--lora-modules", twice])
    renamed = config("lora-modules: {a: {name: b, path: x}}")
    assert "'a' has a second name" in refusal(parse_serve_flags, ["m", renamed])


def test_the_keys_that_vllm_documents_are_taken():
    entry = {"name": "a", "path": "x", "base_model_name": "m", "is_3d_lora_weight": True}
    args = parse_serve_flags(["m", "--lora-modules", json.dumps(entry)])
    assert args.lora_modules == [NamedSource("a", "x")]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("keys create k --prefix a/ --prefix b/", "--prefix: it is given twice"),
        ("keys create k --role use --ro manage", "--role: it is given twice"),
        ("list --key hunter2 --admin-key other", "--admin-key: it is given twice"),
        ("bench --requests 1 --requests=2", "--requests: it is given twice"),
        ("check a --model m --model n", "--model: it is given twice"),
        ("check --model m --task 1", "--task describes an adapter"),
        ("verify a --source s --tolerance 1 --tolerance 2", "--tolerance: it is given twice"),
        ("move-store d --store s3://a/b --store s3://a/c", "--store: it is given twice"),
        ("add a b --label x=1 --label x=2", "label is given twice"),
    ],
)
def test_no_command_drops_a_flag(refusal, monkeypatch, command, words):
    monkeypatch.setenv("ADAPTER_SERVER_URL", "http://[")
    said = refusal(main, command.split())
    assert words in said and "hunter2" not in said


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--max-loras 1 --max_loras 2", "--max-loras: it is given twice"),
        ("--api-key a --api-key b", "--api-key: it is given twice"),
        ("--enable-lora --no-enable-lora", "it is given twice"),
        ("-tp 1 --tensor-parallel-size 2", "it is given twice"),
        ('--hf-overrides {"a":1} --hf-overrides.b 2', "--hf-overrides: it is given twice"),
        ("--hf-overrides.a 1 --hf_overrides.a=2", "--hf-overrides.a is given twice"),
        ("--model other", "two base models"),
        ("--cache-dir here", "--cache-dir is only for an s3:// store"),
        ("--api-key=", "an --api-key is empty"),
        ("--store=", "--store: the path is empty"),
        ('--override-generation-config {"temprature":0}', "'temprature' has no effect"),
        ('--limit-mm-per-prompt {"imgae":1}', "'imgae' is no kind of input"),
        ('--hf-overrides {"a":1,"a":2}', "'a' is given twice"),
        ('--hf-overrides={"b":{"a":1,"a":2}}', "'a' is given twice"),
        ("--max-cache-mib 5", "--max-cache-mib is only for an s3:// store"),
    ],
)
def test_serve_drops_no_flag(refusal, flags, words):
    assert words in refusal(parse_serve_flags, ["m", *flags.split()])


def test_a_later_source_overrides_an_earlier_one(config):
    first = config("port: 1\nseed: 1\nenable-lora: true\nhf-overrides: {a: 1, b: 1}", "1.yaml")
    second = config("port: 2\nseed: 2\nadditional-config.a: 1\nlora-modules: [a=x]", "2.yaml")
    flags = "--port 3 --port 3 --no-enable-lora --hf-overrides.b 2 --lora-modules b=y"
    args = parse_serve_flags(["m", first, second, *flags.split(), "--additional-config", '{"c":1}'])
    assert (args.port, args.seed, args.enable_lora) == (3, 2, False)
    assert (args.hf_overrides, args.additional_config) == ({"a": 1, "b": 2}, {"c": 1})
    assert [each.name for each in args.lora_modules] == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("admin-key:", "'admin-key' has no value"),
        ("api-key: []", "'api-key' has no value"),
        ("api-key: [a, null]", "'api-key' has no value"),
        ("enforce-eager:", "'enforce-eager' takes true or false"),
        ("enforce-eager: 1", "'enforce-eager' takes true or false"),
        ("max-model-len: false", "'max-model-len' takes a value, not false"),
        ("served-model-name: no", "'served-model-name' takes a value, not false"),
        ("lora-modules: false", "'lora-modules' takes a value, not false"),
        ("enable-prompt-adapter: false", "'enable-prompt-adapter' cannot be turned off"),
        ("port: [1, 2]", "'port' takes one value"),
        ("max-loras: 1\nmax_loras: 2", "--max-loras: it is given twice"),
    ],
)
def test_a_yaml_value_that_means_nothing_is_refused(refusal, config, text, words):
    assert words in refusal(parse_serve_flags, [config(f"model: m\n{text}")])


def test_values_that_mean_something_are_used(config):
    text = "disable-log-stats: false\nallowed-origins: [a, b]\nadmin-key: -x\nlora-modules: []"
    args = parse_serve_flags(["m", config(text)])
    assert (args.disable_log_stats, args.allowed_origins) == (False, ["a", "b"])
    assert (args.admin_key, args.lora_modules) == ("-x", [])
    assert parse_settings("m", {"max_model_len": None}).max_model_len is None


def test_a_files_json_keeps_its_numbers_and_its_texts(config):
    file = config(
        "override-generation-config: {temperature: 0.70, top_p: .9}\n"
        "hf-overrides: {theta: 1.0e+6, eps: 1e-5, ids: [1_000], one: '1', 'on': 'true'}\n"
        "served-model-name: [1.10, 1e5]\nlora-modules: {a: {path: 007, scale: 0.50}}"
    )
    overrides = {"theta": 1e6, "eps": 1e-5, "ids": [1000], "one": "1", "on": "true"}
    args = parse_serve_flags(["m", file])
    assert args.override_generation_config == {"temperature": 0.7, "top_p": 0.9}
    assert (args.hf_overrides, args.served_model_name) == (overrides, ["1.10", "1e5"])
    assert [(each.source, each.options.scale) for each in args.lora_modules] == [("007", 0.5)]
    merged = parse_serve_flags(["m", file, "--hf-overrides.more", "2"]).hf_overrides
    assert merged == overrides | {"more": 2}


@pytest.mark.parametrize("key", ["a.b", "a=b", "a+"])
def test_a_key_never_turns_into_another_when_fields_are_merged(refusal, config, key):
    file = config(f"additional-config: {{{key}: 1}}")
    assert parse_serve_flags(["m", file]).additional_config == {key: 1}
    assert repr(key) in refusal(parse_serve_flags, ["m", file, "--additional-config.c=2"])


def test_an_item_of_a_files_list_is_never_a_flag(refusal, config):
    said = refusal(parse_serve_flags, ["m", config("api-key: [a, --public-metrics]")])
    assert "starts with a dash" in said and "--public-metrics" not in said


def test_an_empty_key_in_the_environment_does_not_leave_the_server_open(refusal, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert "VLLM_API_KEY is empty" in refusal(parse_serve_flags, ["m"])
    assert parse_serve_flags(["m", "--admin-key", "k"]).admin_key == "k"
