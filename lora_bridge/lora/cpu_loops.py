"""The compiled loops of the CPU LoRA kernel. They take addresses, which `cpu_kernel.py` checks.

Numba has no 16-bit floats, so bfloat16 travels as uint16 and float16 as int16.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import carray, cfunc, njit, types
from numba.extending import intrinsic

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

_RAW_TYPES = {torch.float32: np.float32, torch.bfloat16: np.uint16, torch.float16: np.int16}
_I32, _F32 = ir.IntType(32), ir.FloatType()
_thread_number = types.ExternalFunction("omp_get_thread_num", types.int32())
_thread_count = types.ExternalFunction("omp_get_num_threads", types.int32())
_inner_loop = njit(fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")


@cache
def thread_body(dtype: torch.dtype) -> Any:
    """A C function that each thread of an OpenMP team runs, on the address of `CALL_FIELDS`."""
    raw = _RAW_TYPES[dtype]

    def run_share(call: Any) -> None:
        _run_share(call, raw)

    return cfunc(types.void(types.CPointer(types.int64)), cache=True)(run_share)


@_inner_loop
def _run_share(call: Any, raw: Any) -> None:
    x, x_stride, inputs, y, y_stride, outputs, first_part, parts, tokens, count = carray(call, 10)
    tokens = carray(_pointer(tokens), (count, 2), np.int64)
    # Each thread takes neighbouring tokens, which share weights, and an equal sum of ranks.
    ends = np.zeros(count + 1, np.int64)
    for at in range(count):
        ranks = _parts(tokens[at, 1], first_part, parts)["rank"]
        ends[at + 1] = ends[at] + ranks.sum()
    share = ends[count] // _thread_count() + 1
    low = share * _thread_number()

    wide, delta = np.empty(inputs, np.float32), np.empty(outputs, np.float32)
    for at in range(count):
        if ends[at] == ends[at + 1] or not low <= ends[at] < low + share:
            continue
        source = carray(_pointer(x + tokens[at, 0] * x_stride), inputs, raw)
        target = carray(_pointer(y + tokens[at, 0] * y_stride), outputs, raw)
        for column in range(inputs):
            wide[column] = _widen(source[column])
        for part in _parts(tokens[at, 1], first_part, parts):
            if part.rank:
                a = carray(_pointer(part.a), (part.rank, inputs), raw)
                bt = carray(_pointer(part.bt), (part.rank, part.width), raw)
                _add_part(target[part.column : part.column + part.width], wide, a, bt, delta)


@_inner_loop
def _parts(address: int, first: int, count: int) -> Any:
    return carray(_pointer(address), first + count, PART)[first:]


@_inner_loop
def _add_part(y: Any, x: Any, a: Any, bt: Any, delta: Any) -> None:
    """`y += bt.T @ a @ x`, summed in float32 and rounded once."""
    for at in range(len(y)):
        delta[at] = _widen(y[at])
    for row in range(0, len(a), RANK_STEP):
        a0, a1, a2, a3 = a[row], a[row + 1], a[row + 2], a[row + 3]
        t0 = t1 = t2 = t3 = np.float32(0)
        for at in range(len(x)):
            t0 += x[at] * _widen(a0[at])
            t1 += x[at] * _widen(a1[at])
            t2 += x[at] * _widen(a2[at])
            t3 += x[at] * _widen(a3[at])
        b0, b1, b2, b3 = bt[row], bt[row + 1], bt[row + 2], bt[row + 3]
        for at in range(len(y)):
            low = t0 * _widen(b0[at]) + t1 * _widen(b1[at])
            delta[at] += low + t2 * _widen(b2[at]) + t3 * _widen(b3[at])
    for at in range(len(y)):
        y[at] = _narrow(delta[at], y)


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), emit


@intrinsic
def _widen(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if value == types.uint16:
            return builder.bitcast(builder.shl(builder.zext(arguments[0], _I32), _I32(16)), _F32)
        if value == types.int16:
            return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), _F32)
        return arguments[0]

    return types.float32(value), emit


@intrinsic
def _narrow(_: Any, value: Any, like: Any) -> Any:
    """To the nearest value of `like`'s type, ties to even."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if like.dtype == types.uint16:
            bits = builder.bitcast(arguments[0], _I32)
            is_odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
            rounded = builder.add(bits, builder.add(is_odd, _I32(0x7FFF)))
            return builder.trunc(builder.lshr(rounded, _I32(16)), ir.IntType(16))
        if like.dtype == types.int16:
            return builder.bitcast(builder.fptrunc(arguments[0], ir.HalfType()), ir.IntType(16))
        return arguments[0]

    return like.dtype(types.float32, like), emit
