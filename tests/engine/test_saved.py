"""What trainers save beside LoRA factors: tokenizers, tokens, heads, scales, biases and norms."""

import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from adapter_server import Client
from adapter_server.cli import main
from tests.support import tokenizers as own
from tests.support.folders import tensors_of
from tests.support.models import VOCAB, save_tiny_model
from tests.support.parity import TOLERANCES, concurrently, gap_to_peft
from tests.support.saved import GROWN, NEW_IDS, SHRUNK, assert_saved_parts, give_biases, saved_zoo
from tests.support.server import ONE_PROCESS, SMALL_CACHE, Server, run_cli, wait_until
from tests.support.tensors import assert_activations
from tests.support.trainers import save_swift_arguments

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning"),
]
CHAT = [{"role": "user", "content": "hi <think> \N{SNOWMAN}snow"}]
OVER, SNOW = NEW_IDS[2:]
OWN = ("ending", "marked", "renamed", "soft-ending")


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    # Its attention has biases, and its head is tied.
    model = save_tiny_model("llama", folder / "tiny", tie_word_embeddings=True, attention_bias=True)
    zoo = saved_zoo(give_biases(model), folder)
    own.beside(zoo, "norms", "ending", own.with_end_token)
    own.beside(zoo, "soft", "soft-ending", own.with_end_token)
    own.beside(zoo, "new-tokens", "marked", own.with_new_tokens)
    own.rename_reserved(own.beside(zoo, "ia3", "renamed", own.with_reserved_tokens))
    closing = own.rename_reserved(own.beside(zoo, "ia3", "unthinking", own.with_reserved_tokens))
    (closing / "chat_template.jinja").write_text(own.ENDING + "<think>\n\n</think>\n\n")
    return zoo


@pytest.fixture(scope="module")
def server(zoo):
    """The adapters imply their flags. The base model's tokenizer lacks the parsers' tokens."""
    flags = [*zoo.flags(), "--dtype", "float32", "--adapter-roots", zoo.folder, *SMALL_CACHE]
    flags += ["--max-loras", 3, "--max-embedding-adapters", 2, "--max-cpu-tokenizers", 2]
    flags += ["--max-num-batched-tokens", 96, "--max-num-seqs", 32, "--max-logprobs", -1]
    flags += ["--reasoning-parser", "deepseek_r1", "--tool-call-parser", "hermes"]
    flags += ["--enable-auto-tool-choice", "--enable-scale-out"]
    with Server(flags, ONE_PROCESS) as server:
        yield server


def tokenizer_of(zoo, model):
    folders = zoo.loras | zoo.prompts
    return transformers.AutoTokenizer.from_pretrained(folders.get(model, zoo.model))


def chat(server, model, **options):
    body = {"messages": CHAT, "temperature": 0, "max_tokens": 8, "return_token_ids": True}
    return server.post("/v1/chat/completions", model=model, **body | options)


def events(server, route, **body):
    with server.http.stream("POST", route, json={**body, "stream": True}) as reply:
        return [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {")]


def test_all_in_one_batch_as_in_peft(server, zoo):
    assert_saved_parts(server, zoo)
    assert_activations(server, zoo, ["dora", "grown"])


def test_no_request_meets_an_id_beyond_its_vocabulary(server):
    sizes = {"base": VOCAB, "dora": VOCAB, "shrunk": SHRUNK, "one-more-row": VOCAB + 1}
    sizes |= {"grown": GROWN, "shrunk-lora+soft": SHRUNK}
    wild = {"temperature": 2, "n": 16, "max_tokens": 160, "logprobs": None}
    replies = concurrently(lambda m: server.complete(m, [5], **wild), [(m,) for m in sizes])
    for (model, size), reply in zip(sizes.items(), replies, strict=True):
        assert size - 4 <= max(max(c["token_ids"]) for c in reply["choices"]) < size, model
        scored = server.complete(model, [5, 6], prompt_logprobs=-1, max_tokens=1)["choices"][0]
        assert sorted(map(int, scored["prompt_logprobs"][1])) == list(range(size))
        for field in (
            {"prompt": [size]},
            {"logit_bias": {size: 5}},
            {"allowed_token_ids": [size]},
            {"stop_token_ids": [size]},
        ):
            body = {"model": model, "prompt": [5], **field}
            assert "vocab" in server.refusal("/v1/completions", 400, **body)
    body = {"model": "shrunk", "prompt": "a", "bad_words": ["\N{SNOWMAN}"], "max_tokens": 1}
    assert server.post("/v1/completions", **body)["choices"]


def test_a_penalty_counts_added_tokens(server, zoo):
    prompt = [*NEW_IDS, 9]
    choice = server.complete("grown", prompt, repetition_penalty=1.8, max_tokens=20)["choices"][0]
    options = {"repetition_penalty": 1.8, "max_new_tokens": 20, "eos_token_id": None}
    assert choice["token_ids"] == zoo.generate("grown", prompt, **options)


def test_each_request_has_its_own_tokenizer_beside_the_others(server, zoo):
    """They are more than the cache holds."""
    models = [(model,) for model in ("base", *OWN) * 2]
    text = "x<300></s><|im_end|><|bot|>" + CHAT[0]["content"]

    def ask(model):
        return chat(server, model), server.complete(model, text)["choices"][0]

    prompts = set()
    for (model,), (reply, choice) in zip(models, concurrently(ask, models), strict=True):
        tokenizer = tokenizer_of(zoo, model)
        expected = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        assert reply["prompt_token_ids"] == expected
        assert server.post("/tokenize", model=model, messages=CHAT)["tokens"] == expected
        assert server.post("/detokenize", model=model, tokens=expected)["prompt"] == (
            tokenizer.decode(expected)
        )
        counted = server.post("/v1/messages/count_tokens", model=model, messages=CHAT)
        assert counted["input_tokens"] == len(expected)
        responded = server.post("/v1/responses", model=model, input=CHAT, max_output_tokens=1)
        assert responded["usage"]["input_tokens"] == len(expected)
        ids = tokenizer.encode(text)
        assert choice["prompt_token_ids"] == ids
        assert (
            server.post("/v1/activations", model=model, prompt=text, layers=[0])["token_ids"] == ids
        )
        assert gap_to_peft(zoo, model, ids, choice) <= TOLERANCES["float32"]
        prompts.add(tuple(ids))
    assert len(prompts) == 4


@pytest.mark.parametrize(
    ("model", "token", "reason"),
    [
        *[(model, 300, "stop") for model in ("ending", "soft-ending", "ia3+soft-ending")],
        *[("base", 300, "length"), ("norms", 300, "length"), ("marked", OVER, "stop")],
        # A trainer adds its end token to the base model's.
        ("ending", 2, "stop"),
    ],
)
def test_it_stops_at_its_own_end_token(server, model, token, reason):
    assert chat(server, model, logit_bias={token: 100})["choices"][0]["finish_reason"] == reason


def test_added_tokens_are_decoded_everywhere(server):
    snow, forced = own.NEW_TOKENS[3], {"allowed_token_ids": [SNOW], "max_tokens": 3}
    choice = chat(server, "marked", **forced, logprobs=True, top_logprobs=1)["choices"][0]
    assert choice["message"]["content"] == 3 * snow
    assert choice["logprobs"]["content"][0]["token"] == snow
    body = {"model": "marked", "prompt": [SNOW], **forced}
    chunks = events(server, "/v1/completions", **body, echo=True)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == 4 * snow
    stopped = server.post("/v1/completions", **body, stop=["w" + snow[0]])["choices"][0]
    assert (stopped["text"], stopped["finish_reason"]) == (snow[:-1], "stop")
    beams = server.post(
        "/v1/completions", **body | {"use_beam_search": True, "n": 2, "echo": False}
    )
    assert len(beams["choices"]) == 2
    generated = {
        "request_id": "a",
        "choices": [{"index": 0, "token_ids": [SNOW], "finish_reason": "stop"}],
    }
    derendered = server.post(
        "/v1/completions/derender", model="marked", generate_responses=[generated]
    )
    assert derendered["choices"][0]["text"] == snow


@pytest.mark.parametrize("grammar", [{"choice": ["\N{SNOWMAN}snow"]}, {"regex": "\N{SNOWMAN}snow"}])
def test_a_grammar_takes_added_tokens_and_the_own_end_token(server, grammar):
    asked = {"structured_outputs": grammar, "max_tokens": 20}
    mine = chat(server, "marked", **asked, logit_bias={SNOW: 50, OVER: 50})["choices"][0]
    assert (mine["token_ids"], mine["finish_reason"]) == ([SNOW, OVER], "stop")
    for model in ("base", "shrunk"):
        assert chat(server, model, **asked)["choices"][0]["message"]["content"] == own.NEW_TOKENS[3]


def test_parsers_find_tokens_that_only_the_adapter_has(server):
    assert "Only adapters whose own tokenizer fits get that parser" in server.log
    ending = {"logit_bias": {own.END_THINK: 100}, "frequency_penalty": 2, "max_tokens": 3}
    thinking = {"allowed_token_ids": [70], "max_tokens": 3}
    assert chat(server, "renamed", **thinking)["choices"][0]["message"]["reasoning"] == "ddd"
    assert chat(server, "base", **thinking)["choices"][0]["message"]["content"] == "ddd"
    chunks = events(server, "/v1/chat/completions", model="renamed", messages=CHAT, **thinking)
    assert "".join(c["choices"][0]["delta"].get("reasoning") or "" for c in chunks) == "ddd"
    # The grammar begins only behind the reasoning.
    asked = {"structured_outputs": {"choice": ["yes"]}, **ending, "max_tokens": 9}
    choice = chat(server, "renamed", **asked)["choices"][0]
    assert (choice["token_ids"][0], choice["message"]["content"]) == (own.END_THINK, "yes")


def test_a_template_that_closes_the_think_block_gets_content(server):
    asked = {"model": "unthinking", "messages": CHAT, "allowed_token_ids": [70], "max_tokens": 3}
    reply = server.post("/v1/chat/completions", **asked)
    message = reply["choices"][0]["message"]
    assert (message["content"], message["reasoning"]) == ("ddd", None)
    chunks = events(server, "/v1/chat/completions", **asked)
    assert "".join(c["choices"][0]["delta"].get("content") or "" for c in chunks) == "ddd"
    body = {"model": "unthinking", "input": "hi", "max_output_tokens": 3, "logit_bias": {70: 100}}
    reply = server.post("/v1/responses", **body)
    assert [item["type"] for item in reply["output"]] == ["message"]
    assert reply["usage"]["output_tokens_details"]["reasoning_tokens"] == 0


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1"])
@pytest.mark.parametrize(
    ("prompt", "output", "expected"),
    [
        ("A:<think>\n\n</think>\n\n", "yes", (None, "yes")),
        ("A:<think>", "hm", ("hm", None)),
        ("A:", "<think>hm</think>yes", ("hm", "yes")),
        ("A:<think>a</think>b Q:c A:", "<think>hm</think>yes", ("hm", "yes")),
    ],
)
def test_parsers_read_the_prompt(zoo, name, prompt, output, expected):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser.parser_manager import ParserManager

    from adapter_server.bridge.frontend.generation.parsers import _fitting

    tokenizer = tokenizer_of(zoo, "unthinking")
    options = {"reasoning_parser_name": name, "tokenizer": tokenizer}
    parser = _fitting(ParserManager.get_parser, options)[0](tokenizer)
    parser.set_prompt_token_ids(tokenizer.encode(prompt))
    assert parser.parse(output, ChatCompletionRequest(messages=CHAT))[:2] == expected
    if expected[0] is None:
        assert parser.count_reasoning_tokens(tokenizer.encode(output)) == 0


def test_a_tool_call_in_renamed_tokens(server, zoo):
    text = '</think><tool_call>{"name": "f", "arguments": {}}</tool_call>'
    tokens = tokenizer_of(zoo, "renamed").encode(text)
    assert {own.TOOL_CALL, own.END_TOOL_CALL} <= set(tokens)
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    request = {"model": "renamed", "messages": CHAT, "tools": tools}
    generated = {
        "request_id": "a",
        "choices": [{"index": 0, "token_ids": tokens, "finish_reason": "stop"}],
    }
    reply = server.post(
        "/v1/chat/completions/derender",
        model="renamed",
        generate_response=generated,
        chat_request=request,
    )
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "f"


def test_generation_settings_are_its_defaults(server, zoo):
    folder = shutil.copytree(zoo.loras["ia3"], zoo.folder / "settings")
    settings = {"eos_token_id": [316, 317], "do_sample": False, "max_new_tokens": 5, "num_beams": 2}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    assert run_cli("add", "settings", folder, "--url", server.url).returncode == 0
    assert "'num_beams'" in server.show("settings")["warnings"][0]
    plain = server.post(
        "/v1/chat/completions", model="settings", messages=CHAT, return_token_ids=True
    )
    assert (
        plain["choices"][0]["token_ids"]
        == chat(server, "ia3", max_tokens=5)["choices"][0]["token_ids"]
    )
    for model, reason in (("settings", "stop"), ("ia3", "length")):
        assert chat(server, model, logit_bias={317: 100})["choices"][0]["finish_reason"] == reason


def with_settings(server, zoo, name, **settings):
    folder = shutil.copytree(zoo.loras["ia3"], zoo.folder / name)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    Client(server.url).add_adapter(name, folder)
    return folder


def test_stops_and_bans_apply_as_in_transformers(server, zoo):
    tokenizer = tokenizer_of(zoo, "base")
    # The first prompt whose answer has a letter early on, but not at its start.
    prompt, free, letter = next(
        (prompt, free, text)
        for prompt in ([5, 6, last] for last in range(7, 99))
        for free in [zoo.generate("ia3", prompt, max_new_tokens=24)]
        for text in map(tokenizer.decode, free[3:12])
        if text.isalpha() and len(set(free[:3])) == 3 and text not in tokenizer.decode(free[:3])
    )
    cases = {
        "stops": {"stop_strings": letter},
        "suppresses": {"suppress_tokens": free[:2]},
        "suppresses-many": {"suppress_tokens": [*range(100, 300), *free[:2]]},
        "bans": {"bad_words_ids": [free[1:3], [2], [free[-1]]]},
        "goes-on": {"min_new_tokens": 9, "eos_token_id": [2, free[1]]},
    }
    for name, settings in cases.items():
        folder = with_settings(server, zoo, name, **settings)
        options = {"max_new_tokens": 24, "tokenizer": tokenizer, **settings}
        expected = zoo.generate("ia3", prompt, **options)
        plain = {"ignore_eos": False, "max_tokens": 24}
        assert server.complete(name, prompt, **plain)["choices"][0]["token_ids"] == expected != free
        main(["verify", name, "--source", str(folder), "--url", server.url])
    chunks = events(server, "/v1/completions", model="stops", prompt=prompt, temperature=0)
    assert letter not in "".join(chunk["choices"][0]["text"] for chunk in chunks)
    # A request's own bad words count beside the adapter's.
    both = {"bad_words": ["d"], "logit_bias": {70: 90, free[0]: 90}}
    tokens = server.complete("suppresses", prompt, **both)["choices"][0]["token_ids"]
    assert {70, free[0]}.isdisjoint(tokens)
    beams = {"model": "bans", "prompt": prompt, "use_beam_search": True}
    assert "beam search cannot follow" in server.refusal("/v1/completions", 400, **beams)
    with_settings(server, zoo, "stops-at-mark", stop_strings=["<s>"])
    choice = chat(server, "stops-at-mark", logit_bias={1: 100})["choices"][0]
    assert (choice["token_ids"], choice["finish_reason"]) == ([1], "stop")


def test_a_temperature_over_2_applies(server, zoo):
    with_settings(server, zoo, "hot", do_sample=True, temperature=50.0)
    first = zoo.logprobs("ia3", [5])[-1]
    token, count = int(first.argmin()), 128
    # At a temperature of 2 this bias would always win.
    body = {"prompt": [5], "max_tokens": 1, "n": count, "seed": 0, "return_token_ids": True}
    reply = server.post("/v1/completions", model="hot", logit_bias={token: 100}, **body)
    share = ((first + 100 * (torch.arange(VOCAB) == token)) / 50).softmax(0)[token]
    drawn = [choice["token_ids"] for choice in reply["choices"]].count([token])
    assert abs(drawn - count * share) <= 4 * (count * share).sqrt()
    for model in ("hot", "ia3"):
        asked = {"model": model, "prompt": [5], "temperature": 3}
        assert "temperature must be in [0, 2]" in server.refusal("/v1/completions", 400, **asked)


def test_the_system_prompt_of_ms_swift_is_the_default(server, zoo):
    folder = shutil.copytree(zoo.loras["ia3"], zoo.folder / "swift")
    system = {"role": "system", "content": 'Be "brief".\n{{ é }}'}
    save_swift_arguments(folder, system=system["content"])
    assert "its own template 'default'" in Client(server.url).add_adapter("s", folder).warnings[0]
    tokenizer, other = tokenizer_of(zoo, "base"), system | {"content": "Other."}
    for sent, trained in ((CHAT, [system, *CHAT]), ([other, *CHAT], [other, *CHAT])):
        expected = tokenizer.apply_chat_template(trained)["input_ids"]
        assert chat(server, "s", messages=sent)["prompt_token_ids"] == expected
    main(["verify", "s", "--source", str(folder), "--url", server.url])


def test_a_tokenizer_is_stored_once_and_goes_with_its_last_adapter(server, zoo):
    def put(name, status=200, **body):
        reply = server.http.put(f"/v1/adapters/{name}", json=body)
        assert reply.status_code == status, reply.text
        return reply.json()

    def with_other_end(tokenizer):
        tokenizer.add_special_tokens({"eos_token": "<310>"})

    before = server.stored()
    zoo.add_lora("plain")
    first, second = (own.beside(zoo, n, f"{n}-310", with_other_end) for n in ("plain", "soft"))
    assert put("a", source=str(first))["kind"] == "lora"
    assert put("b", source=str(second))["kind"] == "soft_prompt"
    assert len(server.stored() - before) == 2
    assert put("merged", merge={"a": 1})["has_tokenizer"]
    assert put("pair", compose=["a", "b"])["has_tokenizer"]
    assert "different tokenizers" in put("x", 400, compose=["ending", "b"])["error"]["message"]
    assert "different tokenizers" in server.refusal(
        "/v1/completions", 400, model="ending+b", prompt="a"
    )
    for name in ("dora", "new-tokens"):
        assert "no plain LoRA" in put("x", 400, merge={name: 1})["error"]["message"]
    for name in ("a", "b", "pair", "merged"):
        assert chat(server, name, logit_bias={310: 100})["choices"][0]["finish_reason"] == "stop"
        server.http.delete(f"/v1/adapters/{name}").raise_for_status()
    wait_until(lambda: server.stored() == before)


def test_check_agrees_with_the_server(server, zoo, capsys, monkeypatch):
    monkeypatch.setattr("os.environ", os.environ.copy())  # The command sets vLLM's defaults.
    fields = ("kind", "rank", "has_chat_template", "has_tokenizer", "vocabulary", "is_scaled")
    served = {each["name"]: each for each in server.http.get("/v1/adapters").json()["data"]}
    for name, folder in (zoo.loras | zoo.prompts).items():
        if name in served:
            main(["check", str(folder), "--model", zoo.model, "--dtype", "float32", "--json"])
            verdict = json.loads(capsys.readouterr().out)
            assert [verdict[key] for key in fields] == [served[name][key] for key in fields], name


def test_verify_compares_what_a_user_sees(server, zoo, capsys):
    def verify(name, source):
        try:
            main(["verify", name, "--source", str(source), "--url", server.url, "--json"])
        except SystemExit as stop:
            assert stop.code == 1
        return " ".join(json.loads(capsys.readouterr().out)["problems"])

    for name in ("marked", "renamed", "shrunk", "dora", "tied"):
        assert verify(name, zoo.loras[name]) == ""
    # As an earlier release would have stored it: with its template, and without its tokenizer.
    partial = shutil.copytree(zoo.loras["norms"], zoo.folder / "partial")
    (partial / "chat_template.jinja").write_text(own.ENDING)
    server.http.put("/v1/adapters/partial", json={"source": str(partial)}).raise_for_status()
    problems = verify("partial", zoo.loras["ending"])
    assert "does not stop at the source's end tokens" in problems
    assert "chat template and tokenizer" in problems
    # The same loss, of files that a trainer saved above the subfolder of a named adapter.
    run = shutil.copytree(zoo.loras["ending"], zoo.folder / "run")
    (run / "policy").mkdir()
    for file in list(run.glob("adapter_*")):
        file.rename(run / "policy" / file.name)
    assert "chat template and tokenizer" in verify("norms", run / "policy")
    # PEFT itself reads no shards.
    tensors = list(tensors_of(run / "policy").items())
    (run / "policy/adapter_model.safetensors").unlink()
    for at in (1, 2):
        shard = run / f"policy/adapter_model-0000{at}-of-00002.safetensors"
        save_file(dict(tensors[at - 1 :: 2]), shard)
    assert verify("ending", run / "policy") == ""
