"""One PostgreSQL and one S3 server for this package. Each test gets a store of its own in them."""

from contextlib import ExitStack

import pytest

from tests.support.fleet import Fleet
from tests.support.services import S3, Postgres


@pytest.fixture(scope="package")
def postgres():
    with Postgres() as postgres:
        yield postgres


@pytest.fixture(scope="package")
def s3(tmp_path_factory):
    with S3() as s3, pytest.MonkeyPatch.context() as patch:
        for name, value in s3.env.items():
            patch.setenv(name, value)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield s3


@pytest.fixture
def folders(llama_zoo):
    return llama_zoo.prompts | llama_zoo.loras


@pytest.fixture
def fleet(postgres, s3):
    with ExitStack() as stack:
        yield Fleet(postgres, s3, stack)
