"""Two replicas on a shared store, started with what the Helm chart renders."""

import pytest
from vllm import envs

from tests.support.chart import Pod
from tests.support.server import ONE_PROCESS, SMALL_CACHE
from tests.support.services import S3, Postgres, free_ports, without_password

ADMIN_KEY = "cluster-secret"


@pytest.fixture(scope="package")
def services():
    with Postgres() as postgres, S3() as s3:
        yield postgres, s3


@pytest.fixture(scope="package")
def pods(llama_zoo, services, tmp_path_factory):
    postgres, s3 = services
    catalog, password = without_password(postgres.new_database())
    store = {"catalog": catalog, "bucket": s3.new_prefix()}
    args = ["--served-model-name", "base", "--dtype", "float32", *SMALL_CACHE]
    # As KServe writes them.
    given = {"name": "given", "path": str(llama_zoo.loras["patterned"])}
    args += ["--enable-lora", "--lora-modules", given, "--adapter-roots", str(llama_zoo.folder)]
    values = {"model": llama_zoo.model, "replicas": 2, "host": "127.0.0.1", "secret": "mine"}
    values |= {"store": store | {"path": str(tmp_path_factory.mktemp("pods"))}, "args": args}
    values |= {"transientLoads": True, "env": ONE_PROCESS | {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}}
    values["modelCachePath"] = str(tmp_path_factory.mktemp("models"))
    # In the chart's empty folder, each start would inspect vLLM's model class again.
    values["env"]["VLLM_CACHE_ROOT"] = envs.VLLM_CACHE_ROOT
    secret = {"ADAPTER_SERVER_ADMIN_KEY": ADMIN_KEY, **s3.env, **password}
    one, other = (Pod(values | {"port": port}, secret) for port in free_ports(2))
    with one, other:
        yield one, other
        assert "Exception in ASGI" not in one.log + other.log
