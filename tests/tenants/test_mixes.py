"""Weights in a request's `model`, under a scoped key."""

import shutil

import peft
import pytest

from tests.support.mixes import with_pefts_sums
from tests.support.parity import TOLERANCES, concurrently, gap_to_peft, random_tokens
from tests.support.server import wait_until

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PROMPT = random_tokens("mixes", 70)
CHAT = [{"role": "user", "content": "hello"}]
MIX = "0.7*dj/wide+0.3*dj/qv"
_SCORED = {"temperature": 0, "logprobs": 0, "return_token_ids": True}
_SUMS = {
    "sum": {"wide": 0.7, "qv": 0.3},
    "other": {"wide": 0.3, "qv": 0.7},
    "halved": {"wide": 0.5},
    "less": {"wide": 1, "ends": -0.4, "qv": 2},
}


@pytest.fixture(scope="module")
def zoo(llama_zoo, tmp_path_factory):
    return with_pefts_sums(llama_zoo, tmp_path_factory.mktemp("sums"), _SUMS)


@pytest.fixture(scope="module")
def dj(admin, new_tenant, llama_zoo):
    tenant, folders = new_tenant("dj"), llama_zoo.loras | llama_zoo.prompts
    for name in ("wide", "qv", "ends", "short", "twin-a"):
        tenant.client.add_adapter(f"dj/{name}", folders[name])
    yield tenant
    for adapter in tenant.client.list_adapters():
        admin.remove_adapter(adapter.name)


def assert_answers_as(tenant, zoo, model, reference, prompt=PROMPT, **fields):
    reply = tenant.ask(model, prompt, **_SCORED, **fields)
    assert reply.status_code == 200, reply.text
    gap = gap_to_peft(zoo, reference, prompt, reply.json()["choices"][0])
    assert gap <= TOLERANCES["float32"], (model, gap)
    return reply


def refusal(tenant, model, status=400, **fields):
    reply = tenant.ask(model, **fields)
    assert reply.status_code == status, reply.text
    return reply.json()["error"]["message"]


@pytest.mark.parametrize("fields", [{}, {"echo": True}], ids=["new", "scored"])
def test_mixes_in_one_batch_answer_as_pefts_sums_and_as_stored_merges(server, dj, zoo, fields):
    dj.client.merge_adapters("dj/stored", {"dj/wide": 0.7, "dj/qv": 0.3})
    references = {
        MIX: "sum",
        "dj/stored": "sum",
        "0.3*dj/wide+0.7*dj/qv": "other",
        "0.5*dj/wide": "halved",
        "dj/wide+-0.4*dj/ends+2*dj/qv": "less",
        "0.5*dj/wide+dj/short": "halved+short",
        f"dj/twin-a+{MIX}": "sum+twin-a",
        "0*dj/qv": "base",
        "dj/wide": "wide",
        "base": "base",
    }
    replies = concurrently(
        lambda model: dj.ask(model, PROMPT, **_SCORED, **fields).json(), [[m] for m in references]
    )
    choices = [reply["choices"][0] for reply in replies]
    assert [reply["model"] for reply in replies] == [*references]
    gaps = [
        gap_to_peft(zoo, r, PROMPT, c) for r, c in zip(references.values(), choices, strict=True)
    ]
    print(f"largest gap to PEFT: {max(gaps):.2g}")
    assert max(gaps) <= TOLERANCES["float32"]
    mixed, stored = (choice["logprobs"]["token_logprobs"][1:] for choice in choices[:2])
    assert mixed == pytest.approx(stored, abs=1e-5)
    # Parity proves nothing unless the weights change the answer.
    for other in ("other", "halved", "wide", "base"):
        assert gap_to_peft(zoo, other, PROMPT, choices[0]) > 2 * TOLERANCES["float32"]


def test_every_way_to_write_it_is_one_mix(dj, zoo):
    prompt = random_tokens("written", 300)
    header = assert_answers_as(dj, zoo, MIX, "sum", prompt).headers["X-Adapter-Versions"]
    assert header == "0.7*dj/wide@1+0.3*dj/qv@1"
    for model in (header, " dj/qv * .3 + 7e-1*dj/wide ", "0.35*dj/wide+.3*dj/qv+.35*dj/wide@1"):
        usage = assert_answers_as(dj, zoo, model, "sum", prompt).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] > 0


def test_every_route_takes_it(server, dj):
    dj.client.merge_adapters("dj/stored", {"dj/wide": 0.7, "dj/qv": 0.3})
    chat = {"messages": CHAT, "max_tokens": 8, "temperature": 0}
    labels = {"query": "a", "items": ["b"], "label_token_ids": [5, 6]}
    for route, body, answer in (
        ("/v1/chat/completions", chat, lambda r: r["choices"]),
        ("/invocations", chat, lambda r: r["choices"]),
        ("/v1/chat/completions/batch", chat | {"messages": [CHAT]}, lambda r: r["choices"]),
        ("/v1/messages", chat, lambda r: r["content"]),
        (
            "/v1/responses",
            {"input": "hello", "max_output_tokens": 8, "temperature": 0},
            lambda r: r["output"][0]["content"],
        ),
        ("/generative_scoring", labels, lambda r: round(r["data"][0]["score"], 4)),
        ("/v1/activations", {"prompt": [5, 6], "layers": [1]}, lambda r: r["layers"]),
    ):
        http = server.http if route == "/v1/activations" else dj.http
        mixed, stored, base = (
            http.post(route, json={"model": model, **body}).raise_for_status()
            for model in ("0.3*dj/qv + 0.7*dj/wide", "dj/stored", "base")
        )
        assert mixed.headers["X-Adapter-Versions"] == "0.3*dj/qv@1+0.7*dj/wide@1"
        assert answer(mixed.json()) != answer(base.json()), route
        assert route == "/v1/activations" or answer(mixed.json()) == answer(stored.json()), route
    assert dj.http.post("/tokenize", json={"model": MIX, "prompt": "ab"}).json()["count"]
    card = dj.http.get(f"/v1/models/{MIX}+dj/short").json()
    assert (card["versions"], card["digests"]) == ("0.7*dj/wide@1+0.3*dj/qv@1+dj/short@1", [])
    assert dj.http.post("/classify", json={"model": MIX, "input": "a"}).status_code == 400
    assert dj.client.send_feedback(dj.ask(MIX).json()["id"], 1).model == "dj/wide@1+dj/qv@1"


def test_it_follows_versions_aliases_and_splits(dj, zoo):
    dj.client.add_adapter("dj/tone", zoo.loras["qv"])
    assert_answers_as(dj, zoo, "0.7*dj/wide+0.3*dj/tone", "sum")
    dj.client.add_adapter("dj/tone", zoo.loras["wide"])
    assert_answers_as(dj, zoo, "0.7*dj/wide+0.3*dj/tone", "wide")
    dj.client.update_adapter("dj/tone", aliases={"old": 1})
    assert_answers_as(dj, zoo, "0.7*dj/tone@2+0.3*dj/tone@old", "sum")
    dj.client.update_adapter("dj/tone", traffic={1: 50, 2: 50})
    drawn = set()
    for user in map(str, range(8)):
        version = dj.ask("dj/tone", user=user).headers["X-Adapter-Versions"]
        reference = "sum" if version == "dj/tone@1" else "wide"
        reply = assert_answers_as(dj, zoo, "0.7*dj/wide+0.3*dj/tone", reference, user=user)
        drawn.add(reply.headers["X-Adapter-Versions"].removeprefix("0.7*dj/wide@1+0.3*"))
    assert drawn == {"dj/tone@1", "dj/tone@2"}
    cards = [dj.http.get("/v1/models/0.5*dj/tone").json() for _ in range(20)]
    assert {card["versions"] for card in cards} == {"0.5*dj/tone@2"}


def test_a_key_mixes_what_it_may_use_and_learns_of_nothing_else(admin, dj, rival, zoo):
    hidden, absent = (refusal(dj, f"0.5*dj/qv+0.5*rival/{n}", 404) for n in ("secret", "secrex"))
    assert hidden == absent.replace("secrex", "secret")
    admin.add_adapter("house", zoo.loras["wide"])
    admin.add_adapter("house", zoo.loras["ends"], activate=False)
    refusal(dj, "0.7*house+0.3*dj/qv", 404)
    admin.update_adapter("house", shared=True)
    assert_answers_as(dj, zoo, "0.7*house+0.3*dj/qv", "sum")
    refusal(dj, "0.7*house@2+0.3*dj/qv", 404)
    refusal(rival, "0.7*house+0.3*dj/qv", 404)
    admin.update_adapter("house", shared=False)
    refusal(dj, "0.7*house+0.3*dj/qv", 404)
    admin.remove_adapter("house")


def test_what_a_merge_refuses_is_the_callers_mistake(server, dj, zoo):
    dj.client.add_adapter("dj/dora", zoo.add("dora", peft.LoraConfig(use_dora=True)))
    dj.client.add_adapter("dj/full", zoo.save_lora("full", r=64, target_modules=["v_proj"]))
    dj.client.add_adapter("dj/apart", zoo.save_lora("apart", r=64, target_modules=["k_proj"]))
    alarms = ("adapter_server_failed_requests_total", "adapter_server_load_failures_total")
    before = [*map(server.metric, alarms)]
    for weights, cause in (
        ({"dj/dora": 1}, "no plain LoRA (it scales layers)"),
        ({"dj/qv": 1, "dj/short": 0.5}, "no plain LoRA (soft prompt)"),
        ({"dj/qv": 1, "dj/full": 0.5}, "it has rank 68 but slots hold rank 64"),
        ({"dj/qv": 1e300}, "the weight 1e+300 makes its values too large"),
    ):
        mix = "+".join(f"{weight}*{name}" for name, weight in weights.items())
        assert cause in refusal(dj, mix) and cause in refusal(dj, mix, stream=True)
        assert cause in dj.http.put("/v1/adapters/dj/x", json={"merge": weights}).text
    assert "one kind" in refusal(dj, "0.5*dj/qv+dj/short+dj/twin-a")
    assert "no comma" in refusal(dj, "0,5*dj/qv")
    assert "use smaller weights" in refusal(dj, "1e38*dj/wide", prompt=PROMPT)
    assert not any("overflow" in text for text in server.show("dj/wide")["warnings"])
    assert [*map(server.metric, alarms)] == before
    # Ranks add up on each module alone.
    assert dj.ask("0.5*dj/full+0.5*dj/apart").is_success


def test_it_has_the_chat_template_that_its_parts_agree_on(dj, zoo, tmp_path):
    for name, template in (("short-chat", "Q"), ("long-chat", "Question")):
        folder = shutil.copytree(zoo.loras["qv"], tmp_path / name)
        (folder / "chat_template.jinja").write_text(template + "{{ messages[0].content }}")
        dj.client.add_adapter(f"dj/{name}", folder)

    def chat(model):
        body = {"model": model, "messages": CHAT, "max_tokens": 1}
        return dj.http.post("/v1/chat/completions", json=body)

    assert chat("0.5*dj/wide+0.5*dj/short-chat").json()["usage"]["prompt_tokens"] == len("Qhello")
    both = "0.5*dj/long-chat+0.5*dj/short-chat"
    assert chat(both).status_code == 400 and "different chat templates" in chat(both).text
    assert "different chat templates" in refusal(dj, both)


def test_a_sweep_leaves_nothing_behind(server, dj):
    def labels():
        lines = server.http.get("/metrics", headers={"Cache-Control": "no-cache"}).text.splitlines()
        return {line.rpartition(" ")[0] for line in lines if "dj/" in line}

    def sweep(weights):
        replies = concurrently(lambda w: dj.ask(f"{w}*dj/wide+0.1*dj/ends"), [[w] for w in weights])
        assert all(reply.is_success for reply in replies)

    sweep([1])
    stored, known, events = server.stored(), labels(), dj.http.get("/v1/events").json()
    sweep([at / 40 for at in range(40)])
    assert server.stored() <= stored and labels() == known
    assert dj.http.get("/v1/events").json() == events
    assert "*" not in dj.http.get("/v1/replicas").text

    def counted():
        return {row.model: row.requests for row in dj.client.list_usage()}

    wait_until(lambda: counted().get("dj/ends+dj/wide") == 41)
    assert "*" not in "".join(counted())
