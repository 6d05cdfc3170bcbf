"""Every type that PEFT saves, merges, pairs, chat templates and `verify`, on one server."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from adapter_server.cli import main
from tests.support.models import load_model, save_tiny_model
from tests.support.parity import TOLERANCES, assert_parity, gap_to_peft, random_tokens
from tests.support.server import ONE_PROCESS, SMALL_CACHE, Server, run_cli, wait_until
from tests.support.types import zoo_of_every_type

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
EXACT = TOLERANCES["float32"]
PROMPT = random_tokens("types", 40)
CHAT = [{"role": "user", "content": "hello"}]
TEMPLATE = "{% for m in messages %}Q: {{ m.content }}{% endfor %} A:"


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("types")
    # Its head is tied, its attention is grouped, and its keys are normalised.
    model = save_tiny_model("qwen3", folder / "tiny", max_position_embeddings=4096)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<past the vocabulary>"])
    tokenizer.save_pretrained(model)
    zoo = zoo_of_every_type(model, folder)
    zoo.add("huge", peft.CartridgeConfig(num_virtual_tokens=3001, num_frozen_tokens=1))
    return zoo


@pytest.fixture(scope="module")
def server(zoo):
    flags = [*zoo.flags(), "--dtype", "float32", "--max-num-batched-tokens", 256]
    flags += ["--adapter-roots", zoo.folder, "--max-cpu-prefix-adapters", 3]
    with Server([*flags, "--enable-prompt-tokens-details", *SMALL_CACHE], ONE_PROCESS) as server:
        yield server


@pytest.fixture
def put(server):
    def put(name, status=200, **body):
        reply = server.http.put(f"/v1/adapters/{name}", json=body)
        assert reply.status_code == status, reply.text
        return reply.json() if status == 200 else reply.json()["error"]["message"]

    return put


def assert_answers_as(server, zoo, model, reference):
    choice = server.complete(model, PROMPT)["choices"][0]
    assert gap_to_peft(zoo, reference, PROMPT, choice) <= EXACT


@pytest.mark.parametrize("options", [{}, {"echo": True, "max_tokens": 2}], ids=["new", "scored"])
def test_every_type_in_one_mixed_batch(server, zoo, options):
    pairs = ["tokens+prefix", "cpt+embedding", "vera+projected", "multitask+head", "pissa+huge"]
    assert_parity(server, zoo, [*zoo.loras, "base", *zoo.prompts, *pairs], **options)


def test_a_long_prefix_takes_no_prefill_and_is_shared_through_the_cache(server, zoo):
    steps, hits = "vllm:iteration_tokens_total_count", "vllm:prefix_cache_hits_total"
    before = {name: server.metric(name) for name in (steps, hits)}
    for seed in ("first", "second"):
        prompt = random_tokens(seed, 9)
        reply = server.complete("huge", prompt, max_tokens=1, cache_salt="long")
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert gap_to_peft(zoo, "huge", prompt, reply["choices"][0]) <= EXACT
    # As text, each would take twelve steps of 256 tokens.
    wait_until(lambda: server.metric(steps) == before[steps] + 2, 5)
    assert server.metric(hits) == before[hits] + 3001 // 32 * 32


@pytest.mark.parametrize("length", [1, 2, 300])
def test_scoring_behind_a_prefix_is_whole_and_leaves_the_cache_right(server, zoo, length):
    prompt = random_tokens("poison", length)
    for echo in (True, False, True):
        reply = server.complete("cartridge", prompt, echo=echo, cache_salt=f"poison {length}")
        choice = reply["choices"][0]
        assert len(choice["logprobs"]["token_logprobs"]) == 6 + length * echo
        assert gap_to_peft(zoo, "cartridge", prompt, choice) <= EXACT


def test_what_cannot_be_asked_of_these_types(server):
    route, body = "/v1/completions", {"prompt": "a"}
    assert "one soft prompt or prefix" in server.refusal(route, 400, model="cpt+prefix", **body)
    posing = {"adapter_server_prefix": ["unknown", 3]}
    assert "is reserved" in server.refusal(route, 400, model="base", vllm_xargs=posing, **body)
    assert "ends at 319" in server.refusal(route, 400, model="embedding", prompt=[320])


def test_options_by_route_upload_and_command(server, zoo, put):
    source = str(zoo.prompts["multitask"])
    assert "a `task` from 0 to 2" in put("task", 400, source=source)
    assert "only soft prompts take a scale" in put("x", 400, source=str(zoo.loras["vera"]), scale=2)
    assert "'scale'" in put("x", 400, source=source, scale=0)
    digest = server.show("multitask")["digest"]
    assert put("task", source=source, task=2)["digest"] == digest
    assert put("task", source=source, task=0)["digest"] != digest
    uploaded = run_cli("add", "task", source, "--task", 2, "--url", server.url, "--json")
    assert json.loads(uploaded.stdout)["digest"] == digest


def test_a_caikit_prompt(server, zoo, put):
    folder = zoo.folder / "caikit"
    folder.mkdir()
    rows = load_file(zoo.prompts["cpt"] / "adapter_model.safetensors")["prompt_embeddings"]
    torch.save(torch.nn.Parameter(rows), folder / "decoder.pt")
    put("caikit", source=str(folder))
    assert_answers_as(server, zoo, "caikit", "cpt")


def test_a_merge_answers_as_pefts_weighted_adapter(server, zoo, put):
    merged = put("mix", merge={"embedding": 0.7, "head@1": -0.3})
    assert (merged["kind"], merged["made_from"]) == ("lora", "0.7 * embedding@1 + -0.3 * head@1")
    put("twice", merge={"mix": 0.5, "head": 0.4})
    model = peft.PeftModel.from_pretrained(load_model(zoo.model), zoo.loras["embedding"], "a")
    model.load_adapter(zoo.loras["head"], "b")
    model.base_model.set_adapter(["a", "b"])
    for name, weights in (("mix", (0.7, -0.3)), ("twice", (0.35, 0.25))):
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                for adapter, weight in zip("ab", weights, strict=True):
                    layer.set_scale(adapter, weight)
        choice = server.complete(name, PROMPT, max_tokens=1)["choices"][0]
        expected = model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1).max().item()
        assert choice["logprobs"]["token_logprobs"][0] == pytest.approx(expected, abs=EXACT)

    assert "'cpt' is no plain LoRA (soft prompt); merge LoRAs only" in put(
        "x", 400, merge={"cpt": 1}
    )
    assert "--max-lora-rank 128" in put("x", 400, merge={"rank-64": 1, "vera": 1})
    assert "did you mean 'vera'" in put("x", 404, merge={"verra": 1})
    assert "'merge'" in put("x", 400, merge={})
    assert "'source'" in put("x", 400, merge={"vera": 1}, source="a")


def test_a_pair_keeps_its_versions_whatever_happens_to_their_names(server, zoo, put):
    folder = zoo.add("passing", peft.LoraConfig(target_modules=["v_proj"]))
    del zoo.loras["passing"]
    digest = put("passing", source=str(folder))["digest"]
    pair = put("both", compose=["prefix", "passing"])
    assert (pair["kind"], pair["rank"], pair["virtual_tokens"]) == ("pair", 8, 45)
    assert pair["made_from"] == "prefix@1+passing@1"
    expected = server.complete("passing+prefix", PROMPT)["choices"][0]["logprobs"]["token_logprobs"]
    server.http.delete("/v1/adapters/passing")
    put("both", compose=["loha", "cpt"])
    assert_answers_as(server, zoo, "both", "loha+cpt")

    # Once this one is collected, so would the removed LoRA have been.
    marker = put("marker", merge={"loha": 0.123})["digest"]
    server.http.delete("/v1/adapters/marker")
    wait_until(lambda: marker not in server.stored())
    server.post("/v1/adapters/both/rollback")
    actual = server.complete("both", PROMPT)["choices"][0]["logprobs"]["token_logprobs"]
    assert actual == pytest.approx(expected, abs=1e-5)
    assert "one kind" in server.refusal("/v1/completions", 400, model="both+cpt", prompt="a")
    server.http.delete("/v1/adapters/both")
    wait_until(lambda: digest not in server.stored())
    assert "compose one LoRA and" in put("x", 400, compose=["loha", "vera"])


def test_an_adapter_is_served_with_its_own_chat_template(server, zoo, put):
    tokenizer = transformers.AutoTokenizer.from_pretrained(zoo.model)

    def with_template(name, source, template):
        folder = shutil.copytree(source, zoo.folder / name)
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder)
        return str(folder)

    def rendered(model, **body):
        body = {"model": model, "messages": CHAT, "max_tokens": 1, "return_token_ids": True, **body}
        return tokenizer.decode(server.post("/v1/chat/completions", **body)["prompt_token_ids"])

    both = {"default": TEMPLATE, "tool_use": "{{ tools[0].function.name }}?"}
    own = with_template("own", zoo.loras["loha"], both)
    assert "own chat template" in run_cli("add", "own", own, "--url", server.url).stdout
    put("own-pair", compose=["own", "prefix"])
    put("own-merge", merge={"own": 1, "vera": 1})
    for model in ("own", "own+cpt", "own-pair", "own-merge"):
        assert rendered(model) == "Q: hello A:"
    tools = [{"type": "function", "function": {"name": "lookup"}}]
    assert rendered("own", tools=tools, tool_choice="none") == "lookup?"
    assert rendered("base") == rendered("loha") == "<s>user: hello\nbot:"
    assert server.post("/tokenize", model="own", messages=CHAT)["count"] == 11
    reply = server.post("/v1/responses", model="own", input="hello", max_output_tokens=1)
    assert reply["usage"]["input_tokens"] == 11

    put("other", source=with_template("other", zoo.prompts["cpt"], "{{ messages[0].content }}"))
    route, body = "/v1/chat/completions", {"model": "own+other", "messages": CHAT}
    assert "different chat templates" in server.refusal(route, 400, **body)
    assert "different chat templates" in put("x", 400, compose=["own", "other"])
    assert_answers_as(server, zoo, "own+other", "loha+cpt")


def test_verify_passes_the_right_source_and_fails_others(server, zoo, capsys):
    def verify(name, *flags):
        try:
            main(["verify", name, *map(str, flags), "--url", server.url, "--json"])
        except SystemExit as stop:
            assert stop.code == 1
            return json.loads(capsys.readouterr().out)["problems"]
        report = json.loads(capsys.readouterr().out)
        assert report["passed"] and report["agreeing_tokens"] == report["tokens"] > 64
        return []

    folders = zoo.prompts | zoo.loras
    assert verify("pissa", "--source", folders["pissa"]) == []
    assert verify("multitask", "--source", folders["multitask"], "--task", 2) == []
    assert verify("scaled", "--source", folders["scaled"], "--scale", 0.125) == []
    for lora in ("embedding", "tokens"):
        pair = ["--source", folders["prefix"], "--source", folders[lora]]
        assert verify(f"{lora}+prefix", *pair) == []
    parts = ["--source", folders["embedding"], "--source", folders["head"]]
    assert verify("0.7*embedding+-0.3*head", *parts) == []
    assert "more than rounding" in verify("0.7*head+-0.3*embedding", *parts)[0]
    assert "more than rounding" in verify("vera", "--source", folders["loha"])[0]
    assert "base model" in verify("base", "--source", folders["loha"], "--tolerance", 99)[0]
    nearby = shutil.copytree(folders["loha"], zoo.folder / "nearby") / "adapter_model.safetensors"
    save_file({key: value * (1 + 1e-6) for key, value in load_file(nearby).items()}, nearby)
    assert [text[:18] for text in verify("loha", "--source", nearby.parent)] == [
        "the digests differ"
    ]
    templated = shutil.copytree(folders["vera"], zoo.folder / "templated")
    (templated / "chat_template.jinja").write_text(TEMPLATE)
    assert "chat template" in verify("vera", "--source", templated)[0]
