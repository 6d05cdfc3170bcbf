"""What the compiled loops of a CPU share: numbers in 16 bits, addresses, and torch's threads.

Numba has no 16-bit floats, so bfloat16 travels as uint16 and float16 as int16.
"""

import ctypes
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import carray, cfunc, njit, types
from numba.extending import intrinsic

from adapter_cpu.native import tiles

RAW_TYPES = {torch.float32: np.float32, torch.bfloat16: np.uint16, torch.float16: np.int16}
_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
# Down to this, `exp` is exact. Below it, its result is all but 0.
LEAST_EXPONENT = np.float32(-80)

thread_number = types.ExternalFunction("omp_get_thread_num", types.int32())
thread_count = types.ExternalFunction("omp_get_num_threads", types.int32())
wait_for_team = types.ExternalFunction("GOMP_barrier", types.void())
inner_loop = njit(fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")

# Importing torch has loaded OpenMP. A second pool would fight its bound, spinning threads.
run_in_team = ctypes.CDLL(None).GOMP_parallel
run_in_team.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
run_in_team.restype = None


def row_dtype(dtype: torch.dtype) -> torch.dtype:
    """In which the tiles multiply rows by weights of `dtype` most quickly."""
    return dtype if dtype == torch.bfloat16 and tiles.MULTIPLIES_BFLOAT16 else torch.float32


def compile_for_team(body: Callable[[Any], None]) -> Any:
    """A C function for `run_in_team`. `body` gets the address of a call's 64-bit fields."""
    return cfunc(types.void(types.CPointer(types.int64)), cache=True)(body)


@cache
def source_digest() -> str:
    """Of this whole package. A body for `compile_for_team` must hold it in its closure.

    Numba's cache is keyed by that closure and the body's own file, and by no other that it calls.
    """
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), emit


@intrinsic
def take_next(_: Any, counter: Any) -> Any:
    """Counts up the number at this address, which a team shares. Returns what it was."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        number = builder.inttoptr(arguments[0], _I64.as_pointer())
        return builder.atomic_rmw("add", number, _I64(1), "monotonic")

    return types.int64(counter), emit


@intrinsic
def size_of(_: Any, like: Any) -> Any:
    return types.int64(like), lambda *_: _I64(like.bitwidth // 8)


@intrinsic
def widen(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if value == types.uint16:
            return builder.bitcast(builder.shl(builder.zext(arguments[0], _I32), _I32(16)), _F32)
        if value == types.int16:
            return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), _F32)
        return arguments[0]

    return types.float32(value), emit


@intrinsic
def narrow(_: Any, value: Any, like: Any) -> Any:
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


@inner_loop
def address_of(array: Any) -> int:
    """Numba frees an array after its last use by name, so it must be the caller's argument."""
    return int(np.int64(array.ctypes.data))


@inner_loop
def borrowed(array: Any) -> Any:
    """A view of the caller's argument, whose slices cost no atomic count of references."""
    return carray(pointer(address_of(array)), array.shape, array.dtype)


@inner_loop
def convert(x: Any, y: Any) -> None:
    for at in range(len(x)):
        y[at] = narrow(widen(x[at]), y)


@inner_loop
def exp(x: Any) -> Any:
    """To float32's precision, for x up to 80. The C library's takes one number at a time."""
    x = LEAST_EXPONENT if x < LEAST_EXPONENT else x
    twos = np.floor(x * np.float32(1 / np.log(2)) + np.float32(0.5))
    rest = x - twos * np.float32(np.log(2))
    series = np.float32(1 / 720)
    for factorial in (120, 24, 6, 2, 1, 1):
        series = series * rest + np.float32(1 / factorial)
    power = twos if twos >= 2 * LEAST_EXPONENT else np.float32(0)
    return series * np.int32((np.int32(power) + 127) << 23).view(np.float32)
