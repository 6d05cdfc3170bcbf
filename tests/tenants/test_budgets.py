"""What a caller's grammars, lists and templates may cost, and that nobody else waits for them."""

import json
import shutil
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import pytest

from adapter_server import RefusalError
from tests.support.grammars import COUNTED, ENDLESS

CHAT = [{"role": "user", "content": "a"}]
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
# Each letter leaves the parser more ways to read the text, and so makes the next token slower.
AMBIGUOUS = 'x ::= x x x | x x | [a-z] | ""'


def chat(tenant, model="base", **fields):
    body = {"model": model, "messages": CHAT, "max_tokens": 8, **fields}
    return tenant.http.post("/v1/chat/completions", json=body)


def refusal(reply):
    assert reply.status_code == 400, reply.text[:300]
    return reply.json()["error"]["message"]


def with_template(zoo, folder, template):
    shutil.copytree(zoo.loras["qv"], folder)
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_would_take_gigabytes_is_refused(acme, stream):
    asked = {"type": "json_schema", "json_schema": {"name": "a", "schema": ENDLESS}}
    for reply in (
        acme.ask("acme/bot", structured_outputs={"json": ENDLESS}, stream=stream),
        chat(acme, response_format=asked, stream=stream),
    ):
        assert "MiB of memory" in refusal(reply)


def test_a_structural_tag_is_tried_in_the_sandbox_and_not_as_the_body_is_read(acme):
    def ask(content):
        return chat(acme, response_format={"type": "structural_tag", "format": content})

    assert "MiB" in refusal(ask({"type": "json_schema", "json_schema": COUNTED}))
    assert "is not valid" in refusal(ask({"type": "regex", "pattern": "("}))
    reply = ask({"type": "const_string", "value": "yes"})
    assert reply.json()["choices"][0]["message"]["content"] == "yes"


@pytest.mark.parametrize(
    ("schema", "answer"),
    [
        ({"enum": [1]}, 1),
        ({"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 20}, 14),
        (
            {
                "enum": [1],
                "allOf": [{"const": 1}],
                "patternProperties": {"a": {}},
                "type": "integer",
            },
            1,
        ),
    ],
)
def test_each_sample_keeps_to_its_schema(acme, schema, answer):
    # Token 19 is "1". The random model would prefer white space.
    options = {"ignore_eos": False, "max_tokens": 9, "logit_bias": {"19": 50}, "temperature": 1}
    reply = acme.ask("acme/bot", structured_outputs={"json": schema}, n=5, **options)
    assert [json.loads(each["text"]) for each in reply.json()["choices"]] == [answer] * 5


def test_a_grammar_that_turns_slow_behind_the_trial_ends_its_own_request(acme, rival):
    rules = f'root ::= "{"b" * 120}" x "!"\n{AMBIGUOUS}'
    options = {"max_tokens": 500, "logit_bias": {"3": -100}, "temperature": 1, "seed": 0}
    reply = acme.ask("base", structured_outputs={"grammar": rules}, **options)
    assert "too long for each token" in refusal(reply)
    assert rival.ask("base", structured_outputs={"regex": "a+"}).status_code == 200


@pytest.mark.parametrize(
    "fields",
    [
        {"bad_words": ["a" * 2**20]},
        {"bad_words": ["a" * 2000]},
        {"bad_words": [f"w{at}" for at in range(5000)]},
        {"stop": "a" * 2**20},
        {"stop_token_ids": list(range(10, 200)), "min_tokens": 1},
        {"allowed_token_ids": [5] * 100_000},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_long_list_is_refused_by_name(acme, fields):
    message = refusal(acme.ask("base", **fields))
    assert (next(iter(fields)) in message, "shorten" in message) == (True, True), message[:300]


def test_slow_templates_hold_up_no_other_tenants(acme, rival, llama_zoo, tmp_path):
    """They are told apart by the order in which they end."""
    for at in range(3):
        template = f"{{% if messages[0].content == 'a' %}}{LOOPS}{{% endif %}}{at}"
        acme.client.add_adapter(
            f"acme/slow{at}", with_template(llama_zoo, tmp_path / str(at), template)
        )
    # It needs more than the first, small budget, and so shares the second queue with them.
    brief = "{% for a in range(99999) %}{% for b in range(60) %}{% endfor %}{% endfor %}a"
    rival.client.add_adapter("rival/brief", with_template(llama_zoo, tmp_path / "brief", brief))
    with ThreadPoolExecutor(3) as pool:
        slow = [pool.submit(chat, acme, f"acme/slow{at}") for at in range(3)]
        wait(slow, return_when=FIRST_COMPLETED)
        assert chat(rival, "rival/brief").status_code == 200
        assert not all(each.done() for each in slow)
    assert all("CPU time" in refusal(each.result()) for each in slow)


def test_slow_templates_hold_up_no_other_tenants_add(acme, rival, llama_zoo, tmp_path):
    endless = with_template(llama_zoo, tmp_path / "endless", LOOPS)
    plain = with_template(llama_zoo, tmp_path / "plain", "{{ messages[0].content }}")
    with ThreadPoolExecutor(5) as pool:
        slow = [pool.submit(acme.client.add_adapter, f"acme/no{at}", endless) for at in range(5)]
        wait(slow, return_when=FIRST_COMPLETED)
        rival.client.add_adapter("rival/plain", plain)
        assert sum(each.done() for each in slow) < 3
    for each in slow:
        with pytest.raises(RefusalError, match="CPU time"):
            each.result()
