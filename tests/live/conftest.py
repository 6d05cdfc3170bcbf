"""One server for this package. It starts with no adapters, and its tests add their own."""

import pytest

from tests.support.hub import Hub
from tests.support.parity import TOLERANCES, gap_to_peft, random_tokens
from tests.support.server import CAN_PAUSE, ONE_PROCESS, SMALL_CACHE, Server

ADMIN_KEY, API_KEY = "admin-secret", "client-secret"
PROMPT = random_tokens("live", 70)


@pytest.fixture(scope="package")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("live")
    for name in ("root", "watched"):
        (home / name).mkdir()
    return home


@pytest.fixture(scope="package")
def hub():
    with Hub() as hub:
        yield hub


@pytest.fixture(scope="package")
def server(tiny_llama, home, hub):
    flags = [tiny_llama, "--served-model-name", "base", "--dtype", "float32", *SMALL_CACHE]
    flags += ["--store", home / "store", "--watch", home / "watched"]
    flags += ["--adapter-roots", home / "root", "--admin-key", ADMIN_KEY, "--api-key", API_KEY]
    flags += ["--max-loras", 1, "--max-cpu-loras", 2, "--max-lora-rank", 32]
    flags += ["--max-prompt-adapters", 1, "--max-cpu-prompt-adapters", 2]
    flags += ["--max-prompt-adapter-tokens", 64, "--keep-versions", 3]
    flags += ["--max-waiting-requests", 4, "--max-adapter-mib", 1, "--max-request-mib", 16]
    env = {"HF_ENDPOINT": hub.url, **CAN_PAUSE, **ONE_PROCESS}
    with Server(flags, env | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}, ADMIN_KEY) as server:
        yield server
        assert "Exception in ASGI" not in server.log


@pytest.fixture(autouse=True)
def _remove_adapters(server):
    yield
    for adapter in server.http.get("/v1/adapters?limit=1000").json()["data"]:
        server.http.delete(f"/v1/adapters/{adapter['name']}")


@pytest.fixture
def folders(llama_zoo):
    return llama_zoo.prompts | llama_zoo.loras


@pytest.fixture
def answers_as(server, llama_zoo):
    """Asserts that `model` answers as the zoo's `reference`, and returns the versions header."""

    def check(model, reference):
        body = {"model": model, "prompt": PROMPT, "max_tokens": 3, "temperature": 0, "logprobs": 0}
        reply = server.http.post("/v1/completions", json=body | {"return_token_ids": True})
        assert reply.status_code == 200, reply.text
        gap = gap_to_peft(llama_zoo, reference, PROMPT, reply.json()["choices"][0])
        assert gap <= TOLERANCES["float32"]
        return reply.headers.get("X-Adapter-Versions")

    return check
