"""One server for this package, with two tenants who have one LoRA each."""

from dataclasses import dataclass

import httpx
import pytest

from adapter_server import Client
from tests.support.connections import PoolPerThread
from tests.support.server import CAN_PAUSE, ONE_PROCESS, SMALL_CACHE, Server

ADMIN_KEY, API_KEY = "admin-secret", "client-secret"


@dataclass
class Tenant:
    key: str
    url: str

    def __post_init__(self):
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=120, transport=PoolPerThread()
        )
        self.client = Client(self.url, self.key)

    def ask(self, model, prompt="a", **fields):
        body = {"model": model, "prompt": prompt, "max_tokens": 3, "ignore_eos": True, **fields}
        return self.http.post("/v1/completions", json=body)


@pytest.fixture(scope="package")
def server(llama_zoo):
    flags = [llama_zoo.model, "--served-model-name", "base", "--dtype", "float32", *SMALL_CACHE]
    flags += ["--admin-key", ADMIN_KEY, "--api-key", API_KEY, "--enable-prompt-tokens-details"]
    flags += ["--adapter-roots", llama_zoo.folder, "--no-hub-sources"]
    env = {"VLLM_ENABLE_RESPONSES_API_STORE": "1", **CAN_PAUSE, **ONE_PROCESS}
    with Server(flags, env, ADMIN_KEY) as server:
        yield server
        assert "Exception in ASGI" not in server.log


@pytest.fixture(scope="package")
def admin(server):
    return Client(server.url, ADMIN_KEY)


@pytest.fixture(scope="package")
def new_tenant(server, admin):
    def create(name, prefix=None, role="manage", **bounds):
        prefix = f"{name}/" if prefix is None else prefix
        return Tenant(admin.create_key(name, prefix, role, **bounds).key, server.url)

    return create


@pytest.fixture(scope="package")
def acme(new_tenant, llama_zoo):
    tenant = new_tenant("acme")
    tenant.client.add_adapter("acme/bot", llama_zoo.loras["qv"])
    return tenant


@pytest.fixture(scope="package")
def rival(new_tenant, llama_zoo):
    tenant = new_tenant("rival")
    tenant.client.add_adapter("rival/secret", llama_zoo.loras["wide"])
    tenant.ask("rival/secret").raise_for_status()
    return tenant
