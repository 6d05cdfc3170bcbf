"""What the compiled loops of a CPU share: numbers in 16 bits, addresses, and torch's threads.

Numba has no 16-bit floats, so bfloat16 travels as uint16 and float16 as int16.
"""

import ctypes
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import cfunc, njit, types
from numba.extending import intrinsic

RAW_TYPES = {torch.float32: np.float32, torch.bfloat16: np.uint16, torch.float16: np.int16}
_I32, _F32 = ir.IntType(32), ir.FloatType()

thread_number = types.ExternalFunction("omp_get_thread_num", types.int32())
thread_count = types.ExternalFunction("omp_get_num_threads", types.int32())
wait_for_team = types.ExternalFunction("GOMP_barrier", types.void())
inner_loop = njit(fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")

# Importing torch has loaded OpenMP. A second pool would fight its bound, spinning threads.
run_in_team = ctypes.CDLL(None).GOMP_parallel
run_in_team.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
run_in_team.restype = None


def compile_for_team(body: Callable[[Any], None]) -> Any:
    """A C function for `run_in_team`. `body` gets the address of a call's 64-bit fields."""
    return cfunc(types.void(types.CPointer(types.int64)), cache=True)(body)


def source_digest(*loops: Any) -> str:
    """Of the files of `loops`, and of this one. A body must hold it in its closure.

    Numba's cache is keyed by that closure and the body's own file, and by no other that it calls.
    """
    files = [__file__, *(inspect.getfile(loop.py_func) for loop in loops)]
    return hashlib.sha256(b"".join(Path(file).read_bytes() for file in files)).hexdigest()


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), emit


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
