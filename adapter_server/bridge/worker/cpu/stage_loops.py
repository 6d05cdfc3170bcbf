"""Runs a list of stages over a step's rows in one call, on all of torch's threads.

The loops take addresses, which `stages.py` checks. Rows are float32 unless a stage says otherwise.
"""

from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import carray

from adapter_commons.worker.native import (
    RAW_TYPES,
    compile_for_team,
    inner_loop,
    narrow,
    pointer,
    source_digest,
    thread_count,
    thread_number,
    wait_for_team,
    widen,
)
from adapter_server.bridge.worker.cpu.product_loops import multiply
from lora_bridge.lora.cpu_loops import add_loras


class Op(IntEnum):
    # From the model's dtype, and back to it.
    WIDEN = 0
    NARROW = 1
    PRODUCT = 2
    ADD_PRODUCT = 3
    ADD_LORAS = 4
    # These two act on the `parts` heads of a row, which start at `first_part`.
    NORM = 5
    ROTATE = 6
    # SiLU of the first half of x, times the second half.
    GATE = 7


# A row of x has `inputs` columns, and one of y has `outputs`. A head has `head` of them.
_FIELDS = ("op", "x", "y", "inputs", "outputs", "weight", "bias", "first_part", "parts", "head")
STAGE = np.dtype([*((name, np.int64) for name in _FIELDS), ("epsilon", np.float64)])
_LEAST = np.float32(-80)
# `tokens` and `adapted` are as for `add_loras`. `counters` has a zero for each stage.
CALL_FIELDS = ("stages", "count", "rows", "positions", "tokens", "adapted", "counters")


@cache
def thread_body(dtype: torch.dtype) -> Any:
    """A C function that each thread of an OpenMP team runs, on the address of `CALL_FIELDS`."""
    raw, sources = RAW_TYPES[dtype], source_digest(multiply, add_loras)

    def run_share(call: Any) -> None:
        _ = sources
        _run_share(carray(call, 7), raw)

    return compile_for_team(run_share)


@inner_loop
def _run_share(call: Any, raw: Any) -> None:
    stages, count, rows, positions, tokens, adapted, counters = call
    for at, stage in enumerate(carray(pointer(stages), count, STAGE)):
        if stage.op == Op.PRODUCT or stage.op == Op.ADD_PRODUCT:
            multiply(stage, rows, counters + 8 * at, stage.op == Op.ADD_PRODUCT, raw)
        elif stage.op != Op.ADD_LORAS:
            _run_rows(stage, rows, positions, raw)
        elif adapted:
            x = (stage.x, 4 * stage.inputs, stage.inputs)
            y = (stage.y, 4 * stage.outputs, stage.outputs)
            add_loras((*x, *y, stage.first_part, stage.parts, tokens, adapted), np.float32, raw)
        else:
            continue
        wait_for_team()


@inner_loop
def _run_rows(stage: Any, rows: int, positions: int, raw: Any) -> None:
    x = carray(pointer(stage.x), (rows, stage.inputs), np.float32)
    y = carray(pointer(stage.y), (rows, stage.outputs), np.float32)
    thread, threads = thread_number(), thread_count()
    for row in range(rows * thread // threads, rows * (thread + 1) // threads):
        if stage.op == Op.WIDEN:
            _convert(carray(pointer(stage.x), x.shape, raw)[row], y[row])
        elif stage.op == Op.NARROW:
            _convert(x[row], carray(pointer(stage.y), y.shape, raw)[row])
        elif stage.op == Op.GATE:
            _gate(x[row, : stage.outputs], x[row, stage.outputs :], y[row])
        else:
            position = carray(pointer(positions), rows, np.int64)[row]
            for part in range(stage.first_part, stage.first_part + stage.parts):
                head = slice(part * stage.head, (part + 1) * stage.head)
                if stage.op == Op.NORM:
                    weight = carray(pointer(stage.weight), stage.head, raw)
                    _normalise(x[row, head], weight, stage.epsilon, y[row, head])
                else:
                    table = carray(pointer(stage.weight), (position + 1, stage.head), raw)
                    _rotate(y[row, head], table[position])


@inner_loop
def _convert(x: Any, y: Any) -> None:
    for at in range(len(x)):
        y[at] = narrow(widen(x[at]), y)


@inner_loop
def _normalise(x: Any, weight: Any, epsilon: float, y: Any) -> None:
    squares = np.float32(0)
    for at in range(len(x)):
        squares += x[at] * x[at]
    scale = np.float32(1 / np.sqrt(squares / len(x) + epsilon))
    for at in range(len(x)):
        y[at] = x[at] * scale * widen(weight[at])


@inner_loop
def _rotate(head: Any, angles: Any) -> None:
    """`angles` holds the cosines, and then the sines. Column i turns with column i + half."""
    half = len(head) // 2
    left, right, sines = head[:half], head[half:], angles[half:]
    for at in range(half):
        cos, sin = widen(angles[at]), widen(sines[at])
        left[at], right[at] = left[at] * cos - right[at] * sin, right[at] * cos + left[at] * sin


@inner_loop
def _gate(gate: Any, up: Any, y: Any) -> None:
    for at in range(len(y)):
        # Below that, `_exp` would overflow and SiLU is all but 0. A NaN stays one.
        value = _LEAST if gate[at] < _LEAST else gate[at]
        y[at] = value / (np.float32(1) + _exp(-value)) * up[at]


@inner_loop
def _exp(x: Any) -> Any:
    """To float32's precision, for x up to 80. The C library's takes one number at a time."""
    x = max(x, _LEAST)
    twos = np.floor(x * np.float32(1 / np.log(2)) + np.float32(0.5))
    rest = x - twos * np.float32(np.log(2))
    series = np.float32(1)
    for order in range(6, 0, -1):
        series = np.float32(1) + series * rest * np.float32(1 / order)
    return series * np.int32((np.int32(twos) + 127) << 23).view(np.float32)
