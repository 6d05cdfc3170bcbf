"""Each family of models on a GPU, with CUDA graphs."""

from importlib.util import find_spec

import pytest

from tests.support.families import FAMILIES
from tests.support.family_checks import FamilyZoo
from tests.support.server import Server
from tests.support.zoo import TIGHT_FLAGS

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(find_spec("vllm") is None, reason="needs vLLM"),
]


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.id)
def test_every_kind_in_mixed_batches(family, tmp_path):
    zoo, dtype = FamilyZoo(family, tmp_path), family.dtype_on_a_gpu
    flags = [*zoo.flags(), *TIGHT_FLAGS, "--dtype", dtype, "--gpu-memory-utilization", "0.1"]
    with Server(flags) as server:
        zoo.assert_served(server, dtype)
