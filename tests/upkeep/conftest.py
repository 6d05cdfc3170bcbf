"""One server for this package, on a store that the tests can look into."""

from functools import partial

import pytest

from adapter_server import Client
from tests.support.server import CAN_PAUSE, NO_RESERVE, ONE_PROCESS, SMALL_CACHE, Server, run_cli
from tests.tenants.conftest import ADMIN_KEY, Tenant

ENV = {"VLLM_ENABLE_RESPONSES_API_STORE": "1", **CAN_PAUSE, **NO_RESERVE, **ONE_PROCESS}


def server_on(zoo, *more, env=None):
    flags = [zoo.model, "--served-model-name", "base", "--dtype", "float32", *SMALL_CACHE]
    flags += ["--admin-key", ADMIN_KEY, "--enable-prompt-tokens-details", "--keep-versions", 3]
    return Server([*flags, *more], ENV | (env or {}), ADMIN_KEY)


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="package")
def server(llama_zoo, store):
    with server_on(llama_zoo, "--store", store, "--adapter-roots", llama_zoo.folder) as server:
        yield server
        assert "Exception in ASGI" not in server.log


@pytest.fixture(scope="package")
def admin(server):
    return Client(server.url, ADMIN_KEY)


@pytest.fixture(scope="package")
def new_tenant(server, admin):
    def create(name, prefix=None, role="manage", **bounds):
        return Tenant(admin.create_key(name, prefix or f"{name}/", role, **bounds).key, server.url)

    return create


@pytest.fixture(scope="package")
def folders(llama_zoo):
    return llama_zoo.prompts | llama_zoo.loras


@pytest.fixture
def cli(server, tmp_path):
    env = {"ADAPTER_SERVER_URL": server.url, "ADAPTER_SERVER_ADMIN_KEY": ADMIN_KEY}
    return partial(run_cli, env=env | {"XDG_CACHE_HOME": str(tmp_path / "cache")})
