"""The compiled matrix product for AVX2: float32 rows times packed weights of any float type.

The weights lie in panels of 16 outputs, as `[outputs / 16, inputs, 16]`. One row reads them in
order at the speed of memory. A batch widens them in registers, once for up to six rows.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.core.cgutils import alloca_once_value, for_range, get_or_insert_function
from numba.extending import intrinsic

from adapter_commons.worker.native import inner_loop, pointer

PANEL = 16
# Their 12 sums, two vectors of weights and one input fill the processor's 16 registers.
_TILE_ROWS = 6
# A block of rows over that many inputs stays in the second cache, and their panel in the first.
_BLOCK_ROWS, _BLOCK_INPUTS = 96, 768
# A thread takes this many panels at a time, so one that was interrupted holds up no other for long.
_CLAIMED_PANELS = 6

_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
_LANES = PANEL // 2
_INTO_SECOND_CACHE = (_I32(0), _I32(2), _I32(1))
_FLOATS, _WORDS = ir.VectorType(_F32, _LANES), ir.VectorType(_I32, _LANES)


@inner_loop
def multiply(stage: Any, rows: int, counter: int, keeps: bool, raw: Any) -> None:
    """`y = x @ weight.T + bias`, or `y +=` if it `keeps`. The team shares `counter`, which is 0."""
    y = carray(pointer(stage.y), (rows, stage.outputs), np.float32)
    bias = carray(pointer(stage.bias), stage.outputs, np.float32)
    blocks, step = -(-rows // _BLOCK_ROWS), PANEL * _CLAIMED_PANELS
    claims = -(-stage.outputs // step)
    while True:
        claim = _take_next(counter)
        if claim >= blocks * claims:
            return
        block, left = claim // claims, claim % claims * step
        top, bottom = rows * block // blocks, rows * (block + 1) // blocks
        right = min(left + step, stage.outputs)
        for row in range(top, bottom):
            sums, shifts = y[row, left:right], bias[left:right]
            for at in range(len(sums)):
                sums[at] = shifts[at] + (sums[at] if keeps else np.float32(0))
        depths = -(-stage.inputs // _BLOCK_INPUTS)
        for depth in range(depths):
            first, last = stage.inputs * depth // depths, stage.inputs * (depth + 1) // depths
            for column in range(left, right, PANEL):
                _add_panel(stage, top, bottom, column, first, last - first, raw)


@inner_loop
def _add_panel(
    stage: Any, top: int, bottom: int, column: int, first: int, count: int, raw: Any
) -> None:
    """Each tile also fetches its share of the next panel, so that memory is read while it adds."""
    like = raw(0)
    size = PANEL * _size_of(like)
    panel = stage.weight + (column // PANEL * stage.inputs + first) * size
    tiles = -(-(bottom - top) // _TILE_ROWS)
    pace = -(-size // tiles)
    for tile in range(tiles):
        row = top + (bottom - top) * tile // tiles
        height = top + (bottom - top) * (tile + 1) // tiles - row
        x = stage.x + 4 * (row * stage.inputs + first)
        y = stage.y + 4 * (row * stage.outputs + column)
        ahead = panel + stage.inputs * size + tile * count * pace
        strides = (4 * stage.inputs, 4 * stage.outputs)
        _add_tile(height, (x, y, panel, count, ahead, pace, *strides), like)


@intrinsic
def _take_next(_: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", _at(builder, arguments[0], _I64), _I64(1), "monotonic")

    return types.int64(counter), emit


@intrinsic
def _size_of(_: Any, like: Any) -> Any:
    return types.int64(like), lambda *_: _I64(like.bitwidth // 8)


@intrinsic
def _add_tile(_: Any, height: Any, fields: Any, like: Any) -> Any:
    """Written in LLVM's own terms, since Numba would not keep the sums in registers."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = [builder.extract_value(arguments[1], at) for at in range(len(fields))]
        for rows in range(1, _TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", arguments[0], _I64(rows))):
                _emit_tile(builder, rows, values, like)

    return types.void(height, fields, like), emit


def _emit_tile(builder: Any, rows: int, fields: list[Any], like: Any) -> None:
    x, y, panel, count, ahead, pace, x_stride, y_stride = fields

    def moved(address: Any, times: Any, step: Any) -> Any:
        return builder.add(address, builder.mul(times, step))

    fused = _function(builder, f"llvm.fma.v{_LANES}f32", _FLOATS, *[_FLOATS] * 3)
    byte = ir.IntType(8)
    fetch = _function(builder, "llvm.prefetch.p0", ir.VoidType(), byte.as_pointer(), *[_I32] * 3)
    sources = [moved(x, _I64(row), x_stride) for row in range(rows)]
    targets = [
        _at(builder, builder.add(moved(y, _I64(row), y_stride), _I64(4 * _LANES * half)), _FLOATS)
        for row in range(rows)
        for half in range(2)
    ]
    sums = [alloca_once_value(builder, builder.load(target, align=4)) for target in targets]
    with for_range(builder, count) as loop:
        builder.call(
            fetch, [_at(builder, moved(ahead, loop.index, pace), byte), *_INTO_SECOND_CACHE]
        )
        line = moved(panel, loop.index, _I64(PANEL * like.bitwidth // 8))
        halves = _load_weights(builder, line, like)
        for row, source in enumerate(sources):
            value = builder.load(_at(builder, moved(source, loop.index, _I64(4)), _F32))
            first_lane = builder.insert_element(_FLOATS(None), value, _I32(0))
            spread = builder.shuffle_vector(first_lane, first_lane, _WORDS(None))
            for total, weights in zip(sums[2 * row :], halves, strict=False):
                builder.store(builder.call(fused, [spread, weights, builder.load(total)]), total)
    for total, target in zip(sums, targets, strict=True):
        builder.store(builder.load(total), target, align=4)


def _load_weights(builder: Any, line: Any, like: Any) -> list[Any]:
    """A panel's 16 weights for one input. In bfloat16, outputs i and i + 8 share a word."""
    if like == types.uint16:
        words = builder.load(_at(builder, line, _WORDS), align=2)
        low, high = builder.shl(words, _WORDS(16)), builder.and_(words, _WORDS(-(2**16)))
        return [builder.bitcast(half, _FLOATS) for half in (low, high)]
    stored = ir.VectorType(ir.HalfType(), _LANES) if like == types.int16 else _FLOATS
    second = builder.add(line, _I64(_LANES * like.bitwidth // 8))
    halves = [builder.load(_at(builder, address, stored), align=2) for address in (line, second)]
    return halves if stored is _FLOATS else [builder.fpext(half, _FLOATS) for half in halves]


def _at(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _function(builder: Any, name: str, result: Any, *parameters: Any) -> Any:
    return get_or_insert_function(builder.module, ir.FunctionType(result, parameters), name)
