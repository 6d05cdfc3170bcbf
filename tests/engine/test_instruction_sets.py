"""The compiled loops on the instruction sets that are narrower than this CPU's."""

import os
import re
import subprocess
import sys

import pytest
from numba.core.codegen import get_host_cpu_features

from tests.support.server import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.wide]


@pytest.mark.parametrize("left_out", ["avx512bf16", "avx512|avx10|evex"])
def test_the_loops_without(left_out):
    features = re.sub(rf"\+(?={left_out})", "-", get_host_cpu_features())
    tests = sorted((ROOT / "tests" / "unit").glob("test_cpu_*.py"))
    command = [sys.executable, "-m", "pytest", "--quiet", "-p", "no:cacheprovider", *tests]
    result = subprocess.run(command, env=os.environ | {"NUMBA_CPU_FEATURES": features}, check=False)
    assert result.returncode == 0
