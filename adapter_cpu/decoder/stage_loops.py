"""Runs a list of stages over a step's rows in one call, on all of torch's threads.

The loops take addresses, which `stages.py` checks.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import carray

from adapter_cpu.decoder.attention_loops import attend, store
from adapter_cpu.linear.lora_loops import shrink
from adapter_cpu.linear.product_loops import multiply
from adapter_cpu.native.primitives import (
    RAW_TYPES,
    address_of,
    compile_for_team,
    convert,
    inner_loop,
    narrow,
    pointer,
    row_dtype,
    source_digest,
    thread_count,
    thread_number,
    wait_for_team,
    widen,
)
from adapter_cpu.native.records import CALL, STAGE, Op


@cache
def thread_body(dtype: torch.dtype) -> Any:
    """A C function that each thread of an OpenMP team runs, on the address of a `CALL`."""
    raw, of_rows = RAW_TYPES[dtype], RAW_TYPES[row_dtype(dtype)]
    sources = source_digest()

    def run_share(call: Any) -> None:
        _ = sources
        _run_share(address_of(carray(call, 1)), raw, of_rows)

    return compile_for_team(run_share)


@inner_loop
def _run_share(address: int, raw: Any, of_rows: Any) -> None:
    call = carray(pointer(address), 1, CALL)[0]
    for at, stage in enumerate(carray(pointer(call.stages), call.count, STAGE)):
        counter = call.counters + 8 * at
        if stage.op == Op.SHRINK:
            if not call.adapted:
                continue
            shrink(stage, call, counter, raw, of_rows)
        elif Op.PRODUCT.value <= stage.op <= Op.GATED_PRODUCT.value:
            multiply(stage, call, counter, raw, of_rows)
        elif stage.op == Op.STORE:
            store(stage, raw)
        elif stage.op == Op.ATTEND:
            attend(stage, counter, raw, of_rows)
        elif stage.narrows:
            _run_rows(stage, call.rows, call.positions, raw, raw)
        else:
            _run_rows(stage, call.rows, call.positions, raw, np.float32)
        wait_for_team()


@inner_loop
def _run_rows(stage: Any, rows: int, positions: int, raw: Any, of_y: Any) -> None:
    x = carray(pointer(stage.x), (rows, stage.inputs), np.float32)
    y = carray(pointer(stage.y), (rows, stage.outputs), of_y)
    thread, threads = thread_number(), thread_count()
    for row in range(rows * thread // threads, rows * (thread + 1) // threads):
        if stage.op == Op.WIDEN:
            convert(carray(pointer(stage.x), x.shape, raw)[row], y[row])
        elif stage.op == Op.COPY:
            convert(x[row], y[row])
        else:
            position = carray(pointer(positions), rows, np.int64)[row]
            for part in range(stage.first_part, stage.first_part + stage.parts):
                head = slice(part * stage.head, (part + 1) * stage.head)
                if stage.op == Op.NORM:
                    weight = carray(pointer(stage.weight), stage.head, raw)
                    _normalise(x[row, head], weight, stage.epsilon, y[row, head])
                else:
                    table = carray(pointer(stage.weight), (position + 1, stage.head), raw)
                    _rotate(x[row, head], table[position])


@inner_loop
def _normalise(x: Any, weight: Any, epsilon: float, y: Any) -> None:
    squares = np.float32(0)
    for at in range(len(x)):
        squares += x[at] * x[at]
    scale = np.float32(1 / np.sqrt(squares / len(x) + epsilon))
    for at in range(len(x)):
        y[at] = narrow(x[at] * scale * widen(weight[at]), y)


@inner_loop
def _rotate(head: Any, angles: Any) -> None:
    """`angles` holds the cosines, and then the sines. Column i turns with column i + half."""
    half = len(head) // 2
    left, right, sines = head[:half], head[half:], angles[half:]
    for at in range(half):
        cos, sin = widen(angles[at]), widen(sines[at])
        left[at], right[at] = left[at] * cos - right[at] * sin, right[at] * cos + left[at] * sin
