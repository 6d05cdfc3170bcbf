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


def test_an_argument_that_would_have_no_effect_is_refused():
    env = os.environ | {"PYTHONPATH": str(RIGS / "ray")}
    said = subprocess.check_output([sys.executable, "-c", _BUILD], env=env, text=True)
    for words, line in zip(_CASES, said.splitlines(), strict=True):
        assert words in line
