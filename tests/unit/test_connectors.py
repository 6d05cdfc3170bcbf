"""Which KV connectors are taken, and what reaches their keys. No engine runs."""

import json
from types import SimpleNamespace

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.engine.arg_utils import EngineArgs
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from adapter_commons.errors import StartupError
from adapter_commons.identity.adapter import UNKNOWN
from adapter_server.bridge.connectors import Connector, keep_embedding_inputs_closed
from adapter_server.bridge.frontend.generation.outside_caches import OutsideCaches
from adapter_server.bridge.frontend.startup.flags import parse_serve_flags
from adapter_server.bridge.scheduler.salted_tokens import Disguises
from tests.support.lmcache import LMCACHE, PACKAGES
from tests.support.parity import random_tokens
from tests.support.vision import save_vision_model

TOKENS = random_tokens("keys", 768)


def connector(name, module=None, **extra):
    settings = {"kv_connector": name, "kv_connector_module_path": module, "kv_role": "kv_both"}
    return settings | {"kv_connector_extra_config": extra}


def parsed(settings):
    return parse_serve_flags(["m", "--kv-transfer-config", json.dumps(settings)]).kv_transfer_config


def within(*nested):
    return connector("MultiConnector", connectors=nested)


@pytest.mark.parametrize(
    "settings",
    [
        connector("LMCacheConnectorV1"),
        connector("LMCacheConnectorV1Dynamic", "lmcache.integration.vllm.lmcache_connector_v1"),
        within(connector("OffloadingConnector"), connector("LMCacheMPConnector")),
        connector("Mine", "my.module", adapter_server_keys="salt"),
        connector("FlexKVConnectorV1", adapter_server_keys="tokens"),
    ],
)
def test_connectors_that_keep_adapters_apart_are_taken(settings):
    assert parsed(settings).kv_connector == settings["kv_connector"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (connector("NixlConnector"), "NixlConnector is not supported: .* share a cache"),
        (connector("MooncakeConnector", adapter_server_keys="salt"), "share a cache"),
        (within(within(connector("MoRIIOConnector"))), "MoRIIOConnector is not supported"),
        (connector("DecodeBenchConnector"), "made-up"),
        (connector("ExampleConnector"), "not yet computed"),
        (connector("FlexKVConnectorV1"), 'set "adapter_server_keys"'),
        (connector("OffloadingConnector", "my.module"), 'set "adapter_server_keys"'),
        (connector("Mine", "my.module", adapter_server_keys=True), '"salt", not True'),
    ],
)
def test_the_others_are_refused(settings, words):
    with pytest.raises(StartupError, match=words):
        parsed(settings)


def test_each_connector_of_vllm_has_been_judged():
    problems = {name: Connector(name).problem or "" for name in KVConnectorFactory._registry}
    unknown = {name for name, problem in problems.items() if "does not know" in problem}
    assert unknown == {"MultiConnector", "FlexKVConnectorV1"}


def test_the_salt_has_the_base_model(tiny_llama):
    def salt(weights="a", settings=connector("OffloadingConnector"), **flags):  # noqa: B008
        config = SimpleNamespace(
            model_config=EngineArgs(tiny_llama, **flags).create_model_config(),
            cache_config=SimpleNamespace(cache_dtype="auto"),
            kv_transfer_config=settings and parsed(settings),
            speculative_config=None,
        )
        return OutsideCaches(config, weights).fitted({}, SamplingParams()).get("cache_salt")

    assert salt() == salt(served_model_name="another", max_model_len=100)
    others = [salt("b"), salt(dtype="float16"), salt(hf_overrides={"rms_norm_eps": 0.1})]
    assert len({salt(), *others, salt(UNKNOWN), salt(UNKNOWN)}) == 6
    assert salt(settings=None) is None


def test_a_connector_opens_no_embedding_inputs(tmp_path):
    model, transfer = (
        save_vision_model("gemma3", tmp_path),
        parsed(connector("OffloadingConnector")),
    )
    config = EngineArgs(model, kv_transfer_config=transfer).create_engine_config()
    media = config.model_config.multimodal_config
    assert media.enable_mm_embeds
    keep_embedding_inputs_closed(config, are_wanted=False)
    assert not (media.enable_mm_embeds or media.allow_missing_mm_embeddings)


def request(salt="a", image=None, rows=None):
    place = PlaceholderRange(offset=256, length=256)
    images = image and [MultiModalFeatureSpec(None, "image", image, place)]
    options = {"cache_salt": salt, "mm_features": images, "prompt_embeds": rows}
    return Request("id", list(TOKENS), SamplingParams(), None, **options)


def disguised(true):
    return Disguises({}).call(lambda seen: seen, true)


@pytest.mark.slow
def test_the_keys_of_lmcache_inside_the_engine(monkeypatch):
    """That connector needs a GPU, so this runs only the code with which it makes its keys."""
    monkeypatch.syspath_prepend(PACKAGES)
    for name in LMCACHE.keys() - {"PYTHONPATH"}:
        monkeypatch.setenv(name, LMCACHE[name])
    from lmcache.inprocess.v1.token_database import ChunkedTokenDatabase
    from lmcache.integration.vllm.utils import extract_mm_features

    def keys(seen):
        return [key for *_, key in database.process_tokens(seen.all_token_ids[:], make_key=False)]

    def shared(one, other):
        return [a == b for a, b in zip(keys(disguised(one)), keys(disguised(other)), strict=True)]

    database, rows = ChunkedTokenDatabase(), torch.ones(len(TOKENS), 4, dtype=torch.bfloat16)
    assert keys(request("a")) == keys(request("b"))
    assert shared(request("a"), request("a")) == [True] * 3
    assert shared(request("a"), request("b")) == [False] * 3
    assert shared(request(rows=rows), request(rows=rows.clone())) == [True] * 3
    assert shared(request(rows=rows), request(rows=-rows)) == [False] * 3
    assert shared(request(image="cat"), request(image="cat")) == [True] * 3
    assert shared(request(image="cat"), request(image="dog")) == [True, False, False]
    assert extract_mm_features(disguised(request(image="cat"))) == ([], [])


def test_an_answer_gets_the_ids_that_it_has_in_the_next_prompt():
    disguises, first = Disguises({}), request()
    kept = disguises.call(lambda seen: seen.all_token_ids, first)
    first.append_output_token_ids([7, 8])
    disguises.call(lambda _: None, first)
    later = Request("later", [*TOKENS, 7, 8], SamplingParams(), None, cache_salt="a")
    assert kept[:] == disguised(later).prompt_token_ids
    assert first.all_token_ids[:] == [*TOKENS, 7, 8]
    assert not any(a == b for a, b in zip(kept, first.all_token_ids, strict=True))
