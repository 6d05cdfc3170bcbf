"""One server for this package, with few slots, short steps and a small KV cache."""

import pytest

from tests.support.server import CAN_PAUSE, Server
from tests.support.zoo import TIGHT_FLAGS


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="package")
def server(llama_zoo, store):
    # 640 tokens of KV cache: too few for the requests of a mixed batch to finish together.
    flags = ["--dtype", "float32", "--block-size", 32, "--num-gpu-blocks-override", 20]
    flags += ["--enable-scale-out", "--store", store]
    with Server([*llama_zoo.flags(), *TIGHT_FLAGS, *flags], CAN_PAUSE) as server:
        yield server
