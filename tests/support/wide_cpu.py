"""A pytest plugin that gives the loops the tiles and layouts of AVX-512 on a CPU that lacks it.

LLVM splits the wide vectors itself. The instruction that multiplies pairs of bfloat16 is written
out in plain ones. `PRETENDED_FEATURES` says which features to pretend.
"""

import os
from unittest.mock import patch

from numba import config

with patch.object(config, "CPU_FEATURES", os.environ["PRETENDED_FEATURES"]):
    from adapter_cpu.native import tiles

assert tiles.HAS_AVX512
_call = tiles._Tile._call


def _call_without_pairs(tile, name, result, *arguments):
    if "dpbf16ps" not in name:
        return _call(tile, name, result, *arguments)
    builder, (total, *pairs) = tile._builder, arguments
    for widen, by in ((builder.and_, -(2**16)), (builder.shl, 16)):
        x, weights = (builder.bitcast(widen(each, each.type(by)), result) for each in pairs)
        total = builder.fadd(total, builder.fmul(x, weights))
    return total


tiles._Tile._call = _call_without_pairs
