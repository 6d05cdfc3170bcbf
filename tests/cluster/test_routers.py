"""Real routers in front of the two replicas."""

import openai
import pytest
import torch

from adapter_server import Client
from tests.cluster.conftest import ADMIN_KEY
from tests.support.parity import TOLERANCES
from tests.support.pooled import vectors_of
from tests.support.routers import GATEWAY_KEY, cohere_reranks, litellm, vllm_router

pytestmark = pytest.mark.slow
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 12}
DOCUMENTS, EXACT = ["Goodbye", "Hello there", "12345"], TOLERANCES["float32"]
MODELS = ("acme/lora", "acme/soft", "acme/lora+acme/soft", "acme/lora@1")


@pytest.fixture(scope="module")
def key(pods, llama_zoo):
    admin = Client(pods[0].url, ADMIN_KEY)
    for name, folder in (("lora", "qv"), ("lora", "wide"), ("soft", "twin-a")):
        admin.add_adapter(f"acme/{name}", (llama_zoo.loras | llama_zoo.prompts)[folder])
    admin.add_adapter("acme/vectors", llama_zoo.loras["qv"], pooling="mean")
    admin.wait_for_replicas()
    return admin.create_key("acme", "acme/").key


def assert_passes_through(url, key, pods):
    def served():
        return [pod.metric("vllm:generation_tokens_total") for pod in pods]

    direct = {
        m: pods[0].post("/v1/chat/completions", model=m, **CHAT)["choices"][0] for m in MODELS
    }
    expected = {model: choice["message"]["content"] for model, choice in direct.items()}
    assert len(set(expected.values())) == len(MODELS)
    before, chats = served(), openai.OpenAI(base_url=f"{url}/v1", api_key=key).chat.completions
    for model in MODELS * 3:
        assert chats.create(model=model, **CHAT).choices[0].message.content == expected[model]
        chunks = list(chats.create(model=model, stream=True, **CHAT))
        parts = [chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices]
        assert "".join(parts) == expected[model] and len(parts) > 1
    assert all(now > then for now, then in zip(served(), before, strict=True))
    with pytest.raises(openai.NotFoundError, match="did you mean"):
        chats.create(model="acme/lorax", **CHAT)


def test_vllm_router(pods, key):
    with vllm_router([pod.url for pod in pods]) as url:
        assert_passes_through(url, key, pods)


def test_litellm(pods, key):
    with litellm([pod.url for pod in pods], key) as url:
        assert_passes_through(url, GATEWAY_KEY, pods)
        gateway = openai.OpenAI(base_url=f"{url}/v1", api_key=GATEWAY_KEY, max_retries=0)
        reply = gateway.embeddings.create(model="acme/vectors@1", input=DOCUMENTS)
        found = torch.tensor([each.embedding for each in reply.data])
        assert found.allclose(vectors_of(pods[0], "acme/vectors", DOCUMENTS), atol=EXACT)
        assert_coheres_clients_rerank(url, GATEWAY_KEY, pods)


def test_coheres_clients(pods, key):
    assert_coheres_clients_rerank(pods[0].url, key, pods)


def assert_coheres_clients_rerank(url, key, pods):
    body = {"model": "acme/vectors", "query": "Hello", "documents": DOCUMENTS, "top_n": 2}
    results = pods[0].post("/rerank", **body)["results"]
    expected = [[r["index"], pytest.approx(r["relevance_score"], abs=EXACT)] for r in results]
    assert cohere_reranks(url, key, body) == [expected, expected]
