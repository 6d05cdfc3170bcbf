"""The compiled loops of the CPU LoRA kernel. They take addresses, which `cpu_kernel.py` checks."""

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
    widen,
)

# The loops take this many rows of a factor at once, so a rank is a multiple of it.
RANK_STEP = 4
# Adds `bt.T @ a @ x` to the `width` columns of y from `column`. a: `[rank, inputs]`; bt: `[rank,
# width]`. A rank of 0 means that the adapter leaves this part of the layer alone.
PART = np.dtype([(name, np.int64) for name in ("a", "bt", "rank", "column", "width")])
# One layer's work. `tokens` points to `[count, 2]`: a row of x and y, and its adapter's `PART`s.
CALL_FIELDS = (
    *("x", "x_stride", "inputs", "y", "y_stride", "outputs"),
    *("first_part", "parts", "tokens", "count"),
)


@cache
def thread_body(dtype: torch.dtype) -> Any:
    """A C function that each thread of an OpenMP team runs, on the address of `CALL_FIELDS`."""
    raw, sources = RAW_TYPES[dtype], source_digest()

    def run_share(call: Any) -> None:
        _ = sources
        add_loras(carray(call, 10), raw, raw)

    return compile_for_team(run_share)


@inner_loop
def add_loras(call: Any, of_rows: Any, raw: Any) -> None:
    """This thread's share. x and y have the type `of_rows`, and the factors the type `raw`."""
    x, x_stride, inputs, y, y_stride, outputs, first_part, parts, tokens, count = call
    tokens = carray(pointer(tokens), (count, 2), np.int64)
    # Each thread takes neighbouring tokens, which share weights, and an equal sum of ranks.
    ends = np.zeros(count + 1, np.int64)
    for at in range(count):
        ranks = _parts(tokens[at, 1], first_part, parts)["rank"]
        ends[at + 1] = ends[at] + ranks.sum()
    share = ends[count] // thread_count() + 1
    low = share * thread_number()

    wide, delta = np.empty(inputs, np.float32), np.empty(outputs, np.float32)
    for at in range(count):
        if ends[at] == ends[at + 1] or not low <= ends[at] < low + share:
            continue
        source = carray(pointer(x + tokens[at, 0] * x_stride), inputs, of_rows)
        target = carray(pointer(y + tokens[at, 0] * y_stride), outputs, of_rows)
        for column in range(inputs):
            wide[column] = widen(source[column])
        for part in _parts(tokens[at, 1], first_part, parts):
            if part.rank:
                a = carray(pointer(part.a), (part.rank, inputs), raw)
                bt = carray(pointer(part.bt), (part.rank, part.width), raw)
                _add_part(target[part.column : part.column + part.width], wide, a, bt, delta)


@inner_loop
def _parts(address: int, first: int, count: int) -> Any:
    return carray(pointer(address), first + count, PART)[first:]


@inner_loop
def _add_part(y: Any, x: Any, a: Any, bt: Any, delta: Any) -> None:
    """`y += bt.T @ a @ x`, summed in float32 and rounded once."""
    for at in range(len(y)):
        delta[at] = widen(y[at])
    for row in range(0, len(a), RANK_STEP):
        a0, a1, a2, a3 = a[row], a[row + 1], a[row + 2], a[row + 3]
        t0 = t1 = t2 = t3 = np.float32(0)
        for at in range(len(x)):
            t0 += x[at] * widen(a0[at])
            t1 += x[at] * widen(a1[at])
            t2 += x[at] * widen(a2[at])
            t3 += x[at] * widen(a3[at])
        b0, b1, b2, b3 = bt[row], bt[row + 1], bt[row + 2], bt[row + 3]
        for at in range(len(y)):
            low = t0 * widen(b0[at]) + t1 * widen(b1[at])
            delta[at] += low + t2 * widen(b2[at]) + t3 * widen(b3[at])
    for at in range(len(y)):
        y[at] = narrow(delta[at], y)
