"""Adapters beside LMCache's own server and connector, against PEFT."""

import os
from functools import partial

import httpx
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from adapter_server import Client
from tests.support.activated import INVOCATION, Invoked, activated, cached_tokens
from tests.support.classifiers import Classifiers
from tests.support.hostile import RARE_TOKEN
from tests.support.isolation import assert_overflows_fail_alone
from tests.support.lmcache import CHUNK, LMCACHE, LMCache
from tests.support.models import save_tiny_model
from tests.support.parity import (
    TOLERANCES,
    assert_core_cases,
    assert_preemption,
    gap_to_peft,
    random_tokens,
)
from tests.support.scoring import assert_scoring
from tests.support.server import CAN_PAUSE, ONE_PROCESS, ROOT, Server, as_prompt_embeds, wait_until
from tests.support.tensors import rows_of
from tests.support.zoo import TIGHT_FLAGS, Zoo, standard_zoo

pytestmark = pytest.mark.slow
EXACT, KEY = TOLERANCES["float32"], "admin-secret"
OUTSIDE_HITS = "vllm:external_prefix_cache_hits_total"
OUTSIDE_QUERIES = "vllm:external_prefix_cache_queries_total"
# With 40 virtual tokens or none, it has three or four whole chunks, and its last token in none.
PROMPT = [*random_tokens("outside", 50), *INVOCATION, *random_tokens("question", 50)]


@pytest.fixture(scope="module")
def lmcache():
    with LMCache() as service:
        yield service


@pytest.fixture(scope="module")
def zoo(tiny_llama, tmp_path_factory):
    zoo = standard_zoo(tiny_llama, tmp_path_factory.mktemp("outside"))
    zoo.add("guard", activated())
    return zoo


def serving(zoo, lmcache, *flags, role="kv_both"):
    env = {**ONE_PROCESS, **CAN_PAUSE, **LMCACHE}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), env["PYTHONPATH"]])
    usual = [*TIGHT_FLAGS, "--dtype", "float32", "--admin-key", KEY, *lmcache.flags(role)]
    return Server([*zoo.flags(), *usual, *flags], env, KEY)


@pytest.fixture(scope="module")
def server(zoo, lmcache):
    with serving(zoo, lmcache, "--num-gpu-blocks-override", "20") as server:
        yield server


def forget(server):
    """Empties vLLM's own prefix cache, so that a later hit can only be LMCache's.

    vLLM declines until LMCache has given back the blocks that it stores.
    """
    wait_until(lambda: server.post("/reset_prefix_cache")["success"])


def reused(server, zoo, model, prompt=PROMPT, *, like=None, **options):
    """Checks the answer, and returns how many of the prompt's tokens LMCache has given."""
    forget(server)
    reply = server.complete(model, prompt, **options)
    reference = Invoked(zoo, prompt) if model == "guard" else zoo
    assert gap_to_peft(reference, like or model, prompt, reply["choices"][0]) <= EXACT, model
    return cached_tokens(reply)


def test_each_kind_reuses_its_own_blocks_and_no_others(server, zoo):
    inline = {name: rows_of(zoo, name).tolist() for name in ("twin-a", "twin-b")}
    plain = ["base", "wide", "qv", "table", "guard"]
    cases = [(model, {}, 96) for model in plain]
    cases += [(model, {}, 88) for model in ("twin-a", "twin-b", "wide+twin-a")]
    cases += [("qv", {"soft_prompt": rows, "like": f"qv+{n}"}, 88) for n, rows in inline.items()]
    assert [reused(server, zoo, model, **more) for model, more, _ in cases] == [0] * len(cases)
    found = [reused(server, zoo, model, **more) for model, more, _ in cases]
    assert found == [count for *_, count in cases]
    assert reused(server, zoo, "base", cache_salt="mine") == 0
    # An activated LoRA's blocks depend on where it starts.
    assert reused(server, zoo, "guard", PROMPT + INVOCATION) == 0


def test_a_prefix_reads_behind_the_blocks_that_vllm_has(server, zoo):
    server.add("twin-prefix", zoo.add_prefix("twin-prefix", 45))
    for expected in (64 - 45, 128 - 45):
        for model in ("prefix", "twin-prefix"):
            forget(server)
            server.complete(model, PROMPT[:20], max_tokens=1)
            reply = server.complete(model, PROMPT)
            assert gap_to_peft(zoo, model, PROMPT, reply["choices"][0]) <= EXACT
            assert cached_tokens(reply) == expected
    assert reused(server, zoo, "prefix") == 0


def test_classifiers(server, zoo, tmp_path):
    classifiers = Classifiers(zoo.model, tmp_path)
    for name in ("spam", "tone"):
        server.add(name, classifiers.add(name, peft.LoraConfig(target_modules="all-linear")))
    for expected in (0, 96):
        for name in classifiers.folders:
            forget(server)
            before, hits = map(server.metric, (OUTSIDE_QUERIES, OUTSIDE_HITS))
            (found,) = server.post("/classify", model=name, input=[PROMPT])["data"]
            gap = (torch.tensor(found["logits"]) - classifiers.logits(name, PROMPT)).abs().max()
            assert gap <= EXACT
            wait_until(lambda before=before: server.metric(OUTSIDE_QUERIES) > before)
            assert server.metric(OUTSIDE_HITS) - hits == expected


def test_prompt_embeds_of_one_length(server, zoo):
    """Their token ids are equal, and LMCache's keys know nothing else of them."""
    table = zoo.reference("base").get_input_embeddings()
    for expected in (0, 64):
        for seed in range(2):
            forget(server)
            prompt = random_tokens(seed, 70)
            rows = as_prompt_embeds(table(torch.tensor(prompt)))
            reply = server.complete("base", None, prompt_embeds=rows)
            assert gap_to_peft(zoo, "base", prompt, reply["choices"][0]) <= EXACT
            assert cached_tokens(reply) == expected


def test_versions_of_one_name(server, zoo):
    prompt = random_tokens("versions", 70)
    for like, expected in [("wide", 0), ("qv", 0), ("wide", 64)]:
        server.add("bot", zoo.loras[like])
        assert reused(server, zoo, "bot", prompt, like=like) == expected


def test_tenants(server, zoo):
    admin, prompt = Client(server.url, KEY), random_tokens("tenants", 70)
    keys = {name: admin.create_key(name, f"{name}/", "manage").key for name in ("acme", "rival")}
    for name, key in keys.items():
        Client(server.url, key).add_adapter(f"{name}/bot", zoo.loras["wide"])

    def cached(name, model):
        forget(server)
        body = {"model": model, "prompt": prompt, "max_tokens": 1}
        headers = {"Authorization": f"Bearer {keys[name]}"}
        return cached_tokens(
            httpx.post(f"{server.url}/v1/completions", json=body, headers=headers).json()
        )

    for expected in (0, 64):
        found = [cached(name, model) for name in keys for model in ("base", f"{name}/bot")]
        assert found == [expected] * 4


def test_blocks_with_nan_harm_nobody_when_they_come_back(server, zoo, hostile):
    """LMCache has stored them by the time that the overflow is seen, and cannot be told."""
    server.add("rare", hostile["rare"])
    body = {"model": "rare", "prompt": [RARE_TOKEN, *PROMPT[:40]], "max_tokens": 1}
    hits = server.metric(OUTSIDE_HITS)
    for _ in range(2):
        forget(server)
        assert "overflow" in server.refusal("/v1/completions", 400, **body)
    wait_until(lambda: server.metric(OUTSIDE_HITS) > hits)
    assert_overflows_fail_alone(server, zoo, hostile, rounds=1)


def test_a_callers_transfer_parameters(server, zoo):
    refusal = partial(server.refusal, "/v1/completions", 400, model="base", prompt=PROMPT)
    for name in ("remote_block_ids", "lmcache.tag.user", "disagg_spec", "cached_token_stats"):
        assert name in refusal(kv_transfer_params={name: [1], "do_remote_prefill": True})
    assert "whole number" in refusal(kv_transfer_params={"lmcache.max_offload_tokens": "x"})
    prompt, limit = random_tokens("limited", 70), {"lmcache.max_offload_tokens": CHUNK}
    routed = {"do_remote_decode": True, "remote_host": None}
    assert reused(server, zoo, "wide", prompt, kv_transfer_params=limit | routed) == 0
    assert reused(server, zoo, "wide", prompt) == CHUNK


def test_beside_other_traffic(server, zoo):
    usual = standard_zoo(zoo.model, zoo.folder / "usual")
    assert_core_cases(server, usual)
    assert_preemption(server, usual)
    assert_scoring(server, usual, ["base", "prefix"])


def test_decode_on_another_server(server, zoo, lmcache):
    """That server gives the name `wide` to other weights, as in the middle of a rollout."""
    prompt = random_tokens("prefill", 70)
    for model in ("base", "wide", "twin-a"):
        server.complete(model, prompt, max_tokens=1)
    forget(server)
    with serving(zoo, lmcache, role="kv_consumer") as decoder:
        assert [reused(decoder, zoo, model, prompt) for model in ("base", "twin-a")] == [64, 56]
        decoder.add("bot", zoo.loras["qv"])
        assert reused(decoder, zoo, "bot", prompt, like="qv") == 0
        decoder.add("bot", zoo.loras["wide"])
        assert reused(decoder, zoo, "bot", prompt, like="wide") == 64


@pytest.mark.wide
def test_other_base_weights_in_the_same_folder(lmcache, tmp_path):
    model = save_tiny_model("llama", tmp_path / "model")
    for expected in ([0, 96], [0, 96]):
        zoo = Zoo(model, tmp_path)
        with serving(zoo, lmcache) as server:
            assert [reused(server, zoo, "base") for _ in expected] == expected
        tensors = load_file(file := f"{model}/model.safetensors")
        tensors["model.layers.0.self_attn.k_proj.weight"] *= 2
        save_file(tensors, file, {"format": "pt"})
