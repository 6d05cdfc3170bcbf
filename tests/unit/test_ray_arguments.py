"""Ray's application is only built here, and no cluster starts."""

import os
import subprocess
import sys

import pytest

from tests.support.services import RIGS

pytestmark = pytest.mark.slow
_NEEDED = {"model": "m", "catalog": "postgresql://a@db/a", "store": "s3://a/b"}
_CASES = {
    "`max_loras` twice": {"max-loras": 1, "max_loras": 2},
    "`admin-key` has no value": {"admin-key": None},
    "move `root-path` to http_options": {"root-path": "/a"},
    "graceful_shutdown_timeout_s": {"shutdown-timeout": 5},
    "--max-request-mib: '0' is not": {"max-request-mib": 0},
    "set VLLM_API_KEY instead": {"api-key": "k"},
    "set PGPASSWORD": {"catalog": "postgresql://a:b@db/a"},
    "built": {"max-request-mib": 1},
}
_BUILD = f"""
from adapter_server import RefusalError
from adapter_server.ray_serve import build

for more in {list(_CASES.values())}:
    try:
        print(build({_NEEDED} | more) and "built")
    except RefusalError as error:
        print(error)
"""


def printed_by(program):
    env = os.environ | {"PYTHONPATH": str(RIGS / "ray")}
    return subprocess.check_output([sys.executable, "-c", program], env=env, text=True).splitlines()


def test_an_argument_that_would_have_no_effect_is_refused():
    for words, line in zip(_CASES, printed_by(_BUILD), strict=True):
        assert words in line


_START_REPLICAS = """
import asyncio
from types import SimpleNamespace as Fields
from ray import serve
from adapter_server import RefusalError
from adapter_server.ray_serve.replica import Replica

for most, own in ((64, None), (2**20, {"spil_at": 4}), (2**20, {"spill_at": 0}), (2**20, [4])):
    config = Fields(max_ongoing_requests=most, user_config=own)
    context = Fields(replica_id=Fields(unique_id="a"), _deployment_config=config)
    serve.get_replica_context = lambda: context
    try:
        asyncio.run(Replica.__init__(Fields(), "no-such-model", {}))
    except RefusalError as error:
        print(error)
"""


def test_a_replica_refuses_a_queue_in_ray_and_a_wrong_user_config_before_its_engine_starts():
    queue, *others = printed_by(_START_REPLICAS)
    assert "`user_config: {spill_at: 64}`" in queue
    assert ["takes only `spill_at`" in line for line in others] == [True] * 3
