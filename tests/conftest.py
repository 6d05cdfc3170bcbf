import os

import pytest

pytest.register_assert_rewrite("tests.support")
# Tests, servers and clients share the cores. By default, each of torch's threads would spin for
# milliseconds while it waits for one that has lost its core. OpenMP reads this as torch loads it.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")

import torch  # noqa: E402

from tests.support.hostile import hostile_adapters  # noqa: E402
from tests.support.inspection import inspect_models_in_process  # noqa: E402
from tests.support.models import describe, save_tiny_model  # noqa: E402
from tests.support.saved import saved_zoo  # noqa: E402
from tests.support.server import starting_warm  # noqa: E402
from tests.support.types import zoo_of_every_type  # noqa: E402
from tests.support.zoo import standard_zoo  # noqa: E402

# The models are tiny, and a second thread would mostly wait for a core that a server has.
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    inspect_models_in_process()
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def _warm_starts():
    with starting_warm():
        yield


@pytest.fixture(scope="module")
def two_threads():
    """For the CPU kernels, whose threads share out the work."""
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("models") / "tiny-llama")


@pytest.fixture(scope="session")
def tiny_base(tiny_llama):
    return describe(tiny_llama)


@pytest.fixture(scope="session")
def llama_zoo(tiny_llama, tmp_path_factory):
    return standard_zoo(tiny_llama, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="session")
def types_zoo(tiny_llama, tmp_path_factory):
    return zoo_of_every_type(tiny_llama, tmp_path_factory.mktemp("types"))


@pytest.fixture(scope="session")
def hostile(tiny_llama, tmp_path_factory):
    return hostile_adapters(tiny_llama, tmp_path_factory.mktemp("hostile"))


@pytest.fixture(scope="session")
def parts_zoo(tiny_llama, tmp_path_factory):
    """With added tokens, heads and scales."""
    return saved_zoo(tiny_llama, tmp_path_factory.mktemp("parts"), every=False)


@pytest.fixture(scope="module")
def browser():
    # Only the console's tests need Playwright.
    from tests.support.browser import chromium

    with chromium() as browser:
        yield browser
