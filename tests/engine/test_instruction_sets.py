"""The compiled loops for the instruction sets that this CPU would not pick."""

import os
import re
import subprocess
import sys

import pytest
from numba.core.codegen import get_host_cpu_features

from tests.support.server import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.wide]

_HERE = get_host_cpu_features()
# What each set needs, and what it lacks.
_SETS = {
    "avx2": ("+avx2", "avx512|avx10|evex"),
    "avx512": ("+avx512bw", "avx512bf16"),
    "avx512-with-bfloat16": ("+avx512bw,+avx512bf16", "nothing"),
}
_OWN = [name for name, (needed, _) in _SETS.items() if {*needed.split(",")} <= {*_HERE.split(",")}]


@pytest.mark.parametrize("name", [name for name in _SETS if [name] != _OWN[-1:]])
def test_the_loops_for(name, tmp_path):
    needed, left_out = _SETS[name]
    tests = sorted((ROOT / "tests" / "unit").glob("test_cpu_*.py"))
    command = [sys.executable, "-m", "pytest", "--quiet", "-p", "no:cacheprovider", *tests]
    if name in _OWN:
        env = {"NUMBA_CPU_FEATURES": re.sub(rf"\+(?={left_out})", "-", _HERE)}
    else:
        # Numba would keep these loops as this CPU's own.
        env = {"PRETENDED_FEATURES": needed, "NUMBA_CACHE_DIR": str(tmp_path)}
        command += ["-p", "tests.support.wide_cpu"]
    assert subprocess.run(command, env=os.environ | env, cwd=ROOT, check=False).returncode == 0
