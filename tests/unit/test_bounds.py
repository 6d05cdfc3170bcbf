"""What a caller or an adapter's author controls is refused past its bound."""

import json
import logging
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adapter_commons.errors import AdapterError, RequestError, TooLargeError
from adapter_commons.sandbox.pool import JobError
from adapter_commons.templates import template_sandbox
from adapter_server.http.bodies import lenient_fields, model_in, strict_fields, user_in
from adapter_server.http.body_shape import MAX_DEPTH, check_shape
from adapter_server.http.long_lists import check_long_lists
from adapter_server.log import Incidents, log_events
from lora_bridge.config import LoraConfig

MODULE = "model.layers.0.self_attn.q_proj"
LOOPS = "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}"


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def check(**fields):
    return check_shape(json.dumps(fields).encode(), 2**20)


def test_nesting_is_counted_outside_of_strings_only():
    assert check(a='\\"' + "[" * 500, b="\\", c=nested(MAX_DEPTH - 1)) is None
    with pytest.raises(RequestError, match="'c' is nested more than 100 deep"):
        check(a="]" * 500, b="\\", c=nested(MAX_DEPTH))
    with pytest.raises(RequestError, match="the body is nested"):
        check_shape(b"[" * 5000, 2**20)


def test_values_and_containers_are_bounded():
    assert check(a="," * 2**19) is None
    for value, what in (([1] * 2**19, "values"), ([[]] * 2**15, "lists and objects")):
        with pytest.raises(TooLargeError, match=what):
            check(a=value)


def test_a_list_far_over_its_limit_is_refused_before_a_route_parses_it():
    body = json.dumps({"stop": ["a"] * 100_000}).encode()
    with pytest.raises(RequestError, match="stop has 100000 entries"):
        check_long_lists("/v1/completions", strict_fields(body) or lenient_fields(body), 16384)


def test_a_long_list_is_refused_at_its_first_wrong_entry():
    def check_lists(route="/v1/completions", **fields):
        return check_long_lists(route, lenient_fields(json.dumps(fields).encode()), 16384)

    message = {"role": "user", "content": [{"type": "text", "text": "a"}]}
    assert check_lists(prompt=[[1, 2]] * 999, messages=[message] * 2000, stop="," * 2000) is None
    for name, entries in (("prompt", [1, "a"]), ("messages", [1]), ("allowed_token_ids", ["x"])):
        with pytest.raises(RequestError, match=f"{name} is not valid"):
            check_lists(**{name: entries * 2000})
    with pytest.raises(RequestError, match="items has more than 1024"):
        check_lists("/generative_scoring", items=["a"] * 1025, other=float("nan"))


@pytest.mark.parametrize(("name", "entry"), [("prompt", "café"), ("messages", {"role": "é"})])
def test_a_long_list_that_is_no_utf_8_is_refused(name, entry):
    body = json.dumps({name: [entry] * 2000}, ensure_ascii=False).encode("cp1252")
    with pytest.raises(RequestError, match=f"{name} is not valid .*UTF-8"):
        check_long_lists("/v1/completions", strict_fields(body), 16384)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(["\\", "u", "d83d", "\ud83d", "\ude00", "😀", '"']), max_size=5))
def test_only_half_of_a_surrogate_pair_is_refused(parts):
    text = json.loads(json.dumps("".join(parts)))
    if any(0xD800 <= ord(character) <= 0xDFFF for character in text):
        with pytest.raises(RequestError, match="'stop' holds half"):
            check(prompt="a", stop=[text])
    else:
        assert check(prompt="a", stop=[text]) is None


@pytest.mark.parametrize("pattern", [r"(.|..|\w)*\d\d\d", r"((a{999}){999}){999}", "a|" * 5000])
def test_a_costly_pattern_is_refused_wherever_it_stands(pattern):
    def config(**fields):
        return LoraConfig(peft_type="LORA", **fields)

    module, layered = MODULE * 3, {"target_modules": ["q_proj"], "layers_to_transform": 0}
    for use in (
        config(target_modules=pattern).targets,
        config(exclude_modules=pattern).targets,
        config(layers_pattern=pattern, **layered).targets,
        config(rank_pattern={pattern: 4}).rank,
        config(alpha_pattern={pattern: 4}).scale,
    ):
        with pytest.raises(AdapterError, match="name the modules in a list"):
            use(module)


def test_a_pattern_that_would_freeze_pythons_engine_gives_its_answer():
    assert not LoraConfig(peft_type="LORA", target_modules="(.*)*X").targets(MODULE)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (LOOPS, "CPU time"),
        ("{{ 'a' * 400000000 }}", "memory"),
        ("{{ 'a' * 2000000 }}", "writes more than"),
        ("{{ 9 ** (9 ** 9) }}", "CPU time"),
    ],
)
def test_a_costly_template_is_refused(template, words):
    with pytest.raises(AdapterError, match=f"its chat template .*{words}"):
        template_sandbox.check(template, with_trial=True)
    assert template_sandbox.render("{{ a | tojson }}", {"a": "é<"}) == '"é<"'


def test_a_template_may_reject_the_trial_chat():
    template = "{{ raise_exception('no system message') }}"
    template_sandbox.check(template, with_trial=True)
    with pytest.raises(JobError, match="no system message"):
        template_sandbox.render(template, {})


def test_a_repeated_fault_is_one_line_in_which_a_users_text_stays_text(capsys, monkeypatch):
    for package in ("adapter_server", "adapter_commons", "prompt_adapter", "lora_bridge"):
        monkeypatch.setattr(logging.getLogger(package), "handlers", [])
        monkeypatch.setattr(logging.getLogger(package), "propagate", True)
    log_events()
    incidents = Incidents(logging.getLogger("adapter_server.test"))
    for _ in range(3):
        incidents.report("a\nb\x1b[31m %s")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(r"Z WARNING a\nb\x1b[31m %s")


@pytest.mark.parametrize(
    ("body", "model", "user"),
    [
        ({"model": "a", "user": "u", "metadata": {"user_id": "v"}}, "a", "u"),
        ({"model": "a", "user": None, "metadata": {"user_id": "v"}}, "a", "v"),
        ({"model": 'NaN\\"Infinity', "logit_bias": {"5": -float("inf")}}, 'NaN\\"Infinity', ""),
        ({"prompt": "\\", "top_p": float("nan"), "model": "a-NaN", "user": "NaN"}, "a-NaN", "NaN"),
        ({"model": 5, "user": [], "metadata": "x"}, "", ""),
        (["model"], "", ""),
    ],
)
def test_the_model_and_the_user_are_those_that_a_route_would_read(body, model, user):
    sent = json.dumps(body).encode()
    fields = strict_fields(sent) or lenient_fields(sent)
    assert (model_in(fields), user_in(fields)) == (model, user)


def test_a_long_text_beside_a_nan_takes_little_memory():
    body = json.dumps({"prompt": 'a\n"' * 2**20, "top_p": float("nan"), "model": "a"}, indent=1)
    sent = body.encode()
    tracemalloc.start()
    try:
        assert model_in(lenient_fields(sent)) == "a"
        assert tracemalloc.get_traced_memory()[1] < 3 * len(sent)
    finally:
        tracemalloc.stop()
