"""Embeddings as input, tuned embedding tables, and activations, on one server."""

import base64
import io
import json
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from safetensors.torch import save

from tests.support.folders import edit_tensors, tensors_of
from tests.support.models import save_tiny_model
from tests.support.parity import TOLERANCES, assert_parity, concurrently, gap_to_peft, random_tokens
from tests.support.server import ONE_PROCESS, ROOT, Server, as_prompt_embeds, wait_until
from tests.support.tensors import (
    assert_activations,
    assert_rows_in,
    embeds_of,
    expected_activations,
    gap_behind_rows,
    rows_of,
)
from tests.support.zoo import TIGHT_FLAGS, standard_zoo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXACT = TOLERANCES["float32"]
PROMPT = random_tokens("tensors", 70)
COMPLETIONS = "/v1/completions"


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensors")
    # Its head is tied, its embeddings are scaled, and its first layer has a sliding window.
    zoo = standard_zoo(save_tiny_model("gemma2", folder / "tiny"), folder)
    zoo.add_table("second-table")
    alone = zoo.add_table("table-alone")
    edit_tensors(alone, {key: None for key in tensors_of(alone) if "lora" in key})
    return zoo


@pytest.fixture(scope="module")
def server(zoo):
    flags = [*zoo.flags(), *TIGHT_FLAGS, "--dtype", "float32", "--enable-scale-out"]
    flags += ["--max-activation-tokens", 400, "--max-activation-mib", 4]
    with Server(flags, ONE_PROCESS) as server:
        yield server


def test_more_tables_than_slots_batch_with_everything_else(server, zoo):
    models = ["table", "base", "second-table", "wide", "table-alone", "table+long", "prefix+table"]
    for options in ({}, {}, {"echo": True, "max_tokens": 2}):
        assert_parity(server, zoo, models, **options)
    listed = [server.show(name) for name in ("table", "table-alone")]
    assert [(entry["kind"], entry["rank"]) for entry in listed] == [
        ("embedding", 8),
        ("embedding", None),
    ]
    assert "one kind" in server.refusal(COMPLETIONS, 400, model="table-alone+wide", prompt="a")
    posing = {"vllm_xargs": {"adapter_server_table": "x"}}
    assert "is reserved" in server.refusal(COMPLETIONS, 400, prompt="a", **posing)


def test_tables_share_no_cache_and_their_files_go_with_their_last_name(server, zoo):
    for model, cached in [("table-alone", 0), ("base", 0), ("table-alone", 64)]:
        reply = server.complete(model, PROMPT, cache_salt="tables")
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        assert gap_to_peft(zoo, model, PROMPT, reply["choices"][0]) <= EXACT
    stored = server.stored()
    server.add("passing", zoo.add_table("passing"))
    assert len(server.stored() - stored) == 2
    server.http.put("/v1/adapters/both", json={"compose": ["passing", "short"]}).raise_for_status()
    server.http.delete("/v1/adapters/passing")
    choice = server.complete("both", PROMPT)["choices"][0]
    assert gap_to_peft(zoo, "passing+short", PROMPT, choice) <= EXACT
    server.http.delete("/v1/adapters/both")
    wait_until(lambda: server.stored() == stored)


def test_a_table_that_is_also_the_head(server, zoo):
    whole = {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"]}
    folder = zoo.add("tied", peft.LoraConfig(ensure_weight_tying=True, **whole))
    server.add("tied", folder)
    choice = server.complete("tied", PROMPT, echo=True)["choices"][0]
    assert gap_to_peft(zoo, "tied", PROMPT, choice) <= EXACT
    server.http.delete("/v1/adapters/tied").raise_for_status()


def test_a_soft_prompt_in_the_request_answers_as_the_stored_one(server, zoo):
    rows = rows_of(zoo, "twin-a")
    encoded = base64.b64encode(save({"any name": rows})).decode()
    cases = [("base", rows.tolist()), ("wide", encoded), ("ends", encoded), ("table", encoded)]
    server.complete("short", PROMPT)
    misses = server.metric('adapter_server_slot_misses_total{kind="soft_prompt"}')
    replies = concurrently(lambda m, r: server.complete(m, PROMPT, soft_prompt=r, echo=True), cases)
    for (model, _), reply in zip(cases, replies, strict=True):
        assert (reply["model"], reply["usage"]["prompt_tokens"]) == (model, len(PROMPT))
        reference = "twin-a" if model == "base" else f"{model}+twin-a"
        assert gap_to_peft(zoo, reference, PROMPT, reply["choices"][0]) <= EXACT
    assert server.metric('adapter_server_slot_misses_total{kind="soft_prompt"}') == misses
    assert server.show("short")["residency"] == "device"


def test_a_soft_prompt_is_cached_by_content(server, zoo):
    a, b = rows_of(zoo, "twin-a"), rows_of(zoo, "twin-b")
    encoded = base64.b64encode(save({"rows": a})).decode()
    for rows, name, cached in [
        (a.tolist(), "twin-a", 0),
        (b.tolist(), "twin-b", 0),
        (encoded, "twin-a", 56),
    ]:
        reply = server.complete("base", PROMPT, soft_prompt=rows, cache_salt="content")
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        assert gap_to_peft(zoo, name, PROMPT, reply["choices"][0]) <= EXACT


def test_bad_soft_prompts(server):
    def encoded(**tensors):
        return base64.b64encode(save(tensors)).decode()

    row = [0.5] * 128
    for rows, words in [
        ([[0.5] * 64], "rows of 128 values"),
        ([row, row[1:]], "ragged"),
        ([["a"] * 128], "not numeric"),
        ([], "one or more rows"),
        ([[]], "one or more rows"),
        (7, "one or more rows"),
        ([[1e39] * 128], "NaN or infinite"),
        ([row] * 257, "over the limit of 256 rows"),
        ("not base64", "cannot be read"),
        (encoded(a=torch.ones(1, 128), b=torch.ones(1, 128)), "one tensor"),
        (encoded(a=torch.ones(1, 128).long()), "holds no floats"),
        (encoded(a=torch.ones(257, 128)), "over the limit of 256 rows"),
    ]:
        assert words in server.refusal(COMPLETIONS, 400, prompt="a", soft_prompt=rows, stream=True)
    body = {"prompt": "a", "soft_prompt": [row]}
    assert "of its own" in server.refusal(COMPLETIONS, 400, model="prefix", **body)
    assert "cannot apply" in server.refusal("/v1/completions/render", 400, **body)
    assert "cannot apply" in server.refusal("/detokenize", 400, tokens=[5], **body)
    assert "virtual tokens" in server.refusal(
        COMPLETIONS, 400, prompt=[5] * 400, soft_prompt=[row] * 200
    )
    not_a_number = json.dumps({**body, "soft_prompt": [[float("nan")] * 128]})
    assert "NaN" in server.http.post(COMPLETIONS, content=not_a_number).text


def test_prompt_embeds_batch_with_every_kind_of_adapter_and_with_penalties(server, zoo):
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(assert_parity, server, zoo, ["qv", "base", "twin-b"], max_tokens=40)
        assert_rows_in(server, zoo, ["base", "wide", "ends", "table", "twin-a", "prefix", "base"])
        beside.result()
    embeds = as_prompt_embeds(embeds_of(zoo, PROMPT))
    for cached in (0, 64):
        reply = server.complete("qv", None, prompt_embeds=embeds, cache_salt="embeds")
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        assert gap_to_peft(zoo, "qv", PROMPT, reply["choices"][0]) <= EXACT


def test_prompt_embeds_within_a_chat(server, zoo):
    rows = rows_of(zoo, "short")
    parts = [{"type": "prompt_embeds", "data": as_prompt_embeds(rows)}]
    body = {"model": "table", "messages": [{"role": "user", "content": parts}], "temperature": 0}
    reply = server.post(
        "/v1/chat/completions", **body, max_tokens=4, logprobs=True, return_token_ids=True
    )
    ids, choice = torch.tensor(reply["prompt_token_ids"]), reply["choices"][0]
    embeds = zoo.reference("table").get_input_embeddings()(ids).detach()
    embeds[ids == 0] = rows
    choice["logprobs"]["token_logprobs"] = [t["logprob"] for t in choice["logprobs"]["content"]]
    assert gap_behind_rows(zoo, "table", embeds, choice) <= EXACT
    assert "score" in server.refusal("/v1/chat/completions", 400, **body, prompt_logprobs=0)
    parts[0]["data"] = as_prompt_embeds(rows.to_sparse())
    for route in ("/v1/chat/completions", "/tokenize"):
        assert "sparse" in server.refusal(route, 400, **body)


def test_bad_prompt_embeds(server):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/0", bytes(2**22))
    for payload, words in [
        (torch.ones(2, 64), "rows of 128 values"),
        (torch.ones(0, 128), "one or more rows"),
        (torch.full((2, 128), torch.nan), "NaN or infinite"),
        (torch.ones(2, 128).to_sparse(), "sparse"),
        (torch.ones(512, 128), "fills the context"),
        (torch.ones(1, 1).expand(10**9, 128), "compressed or a view"),
        (base64.b64encode(packed.getvalue()).decode(), "compressed or a view"),
        ("bm8gdGVuc29y", "cannot be read"),
    ]:
        payload = payload if isinstance(payload, str) else as_prompt_embeds(payload)
        assert words in server.refusal(COMPLETIONS, 400, prompt_embeds=payload, stream=True)


def test_activations_with_every_kind_of_adapter_leave_generation_unchanged(server, zoo):
    cases = [(model, PROMPT) for model in ("qv", "base", "patterned+twin-b")]
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(
            concurrently, lambda m, p: server.complete(m, p, max_tokens=300), cases
        )
        wait_until(lambda: server.metric("vllm:num_requests_running") > 1)
        assert_activations(server, zoo, ["base", "long", "prefix", "qv+cartridge"])
        assert_activations(server, zoo, ["wide", "ends", "table+short"])
        for (model, _), reply in zip(cases, beside.result(), strict=True):
            assert gap_to_peft(zoo, model, PROMPT, reply["choices"][0]) <= EXACT


def test_activations_as_json_of_text_behind_a_soft_prompt(server, zoo):
    rows = rows_of(zoo, "short").tolist()
    reply = server.post("/v1/activations", prompt="hello", layers=[0], soft_prompt=rows)
    assert reply["token_ids"] == server.post("/tokenize", prompt="hello")["tokens"]
    expected = expected_activations(zoo, "short", reply["token_ids"])["0.hidden_states"]
    assert {layer: list(outputs) for layer, outputs in reply["layers"].items()} == {
        "0": ["hidden_states"]
    }
    actual = torch.tensor(reply["layers"]["0"]["hidden_states"])
    torch.testing.assert_close(actual, expected, atol=EXACT, rtol=0)


def test_what_cannot_be_asked_of_activations(server):
    for change, status, words in [
        ({"layers": [2]}, 400, "no layer 2"),
        ({"layers": [-1]}, 400, "'layers.0'"),
        ({"layers": []}, 400, "'layers'"),
        ({"outputs": ["logits"]}, 400, "'hidden_states'"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [320]}, 400, "ends at 319"),
        ({"prompt": "a" * 401}, 400, "--max-activation-tokens"),
        ({"prompt": "a" * 400, "outputs": ["attention_weights"]}, 400, "take safetensors"),
        ({"model": "wied"}, 404, "did you mean 'wide'"),
    ]:
        assert words in server.refusal(
            "/v1/activations", status, **{"prompt": "a", "layers": [0]} | change
        )


def test_the_examples(server, zoo):
    def lines(example, *arguments):
        command = [sys.executable, ROOT / "examples" / example, server.url, *arguments]
        return subprocess.check_output(command, text=True).splitlines()

    first, second = (line.partition("]: ")[2] for line in lines("context_vectors.py"))
    assert first != second
    whole, kept = (int(line.split()[1]) for line in lines("prune_prompt.py"))
    assert kept == whole // 2
    assert lines("embedding_table.py", zoo.model) == ["Our team is called Blue"]
