"""The compiled matrix product: rows times packed weights of any float type, summed in float32.

The weights lie in groups of panels. One row reads them at the speed of memory, and a batch
reads them once for up to six rows.
"""

from typing import Any

import numpy as np
from numba import carray

from adapter_cpu.linear.lora_loops import MOST_PARTS, expand
from adapter_cpu.native.primitives import (
    LEAST_EXPONENT,
    address_of,
    exp,
    inner_loop,
    narrow,
    pointer,
    size_of,
    take_next,
    thread_count,
)
from adapter_cpu.native.records import Op
from adapter_cpu.native.tiles import GROUP, PANEL, TILE_ROWS, add_packed_tile

# A block of rows over that many lines stays in the second cache.
BLOCK_ROWS, _BLOCK_LINES = 96, 768
# A thread takes this many columns at a time, so an interrupted one holds up no other for long.
_CLAIM = 96 // GROUP * GROUP
# The lists of addresses that a block has. The last two are of its tokens that have a LoRA.
_XS, _YS, _BIASES, _LOWS, _ADAPTED_YS = range(5)


@inner_loop
def multiply(stage: Any, call: Any, counter: int, raw: Any, of_rows: Any) -> None:
    """This thread's share of any of the three products. The team shares `counter`, which is 0."""
    blocks, claims = -(-call.rows // call.height), -(-stage.outputs // _CLAIM)
    halves, leap = 2 if stage.op == Op.GATED_PRODUCT else 1, thread_count() * _CLAIM
    places = np.empty((5, BLOCK_ROWS), np.int64)
    # The two halves of a gated product.
    both = np.empty((BLOCK_ROWS, 2, _CLAIM), np.float32)
    while True:
        claim = take_next(counter)
        if claim >= blocks * claims:
            return
        block, left = claim // claims, claim % claims * _CLAIM
        top, right = block * call.height, min(left + _CLAIM, stage.outputs)
        rows = min(call.height, call.rows - top)
        tokens = _list(stage, call, block, places, both, of_rows)
        # The threads' claims mostly take turns. The next layer's weights lie behind these.
        later = left + leap
        if later >= stage.outputs:
            later += (halves - 1) * stage.outputs if block == blocks - 1 else -claims * _CLAIM
        for half in range(halves):
            first, last = left + half * stage.outputs, right + half * stage.outputs
            offset = 4 * (half * _CLAIM - first) if halves == 2 else 0
            then = left + stage.outputs if half < halves - 1 else later
            _add_weights(stage, places, (rows, first, last, offset, then), raw, of_rows)
            lists = (address_of(places[_LOWS]), address_of(places[_ADAPTED_YS]))
            expand(stage, call, tokens, lists, (first, last, offset, leap), raw)
        if halves == 2:
            _gate(stage, both, (top, rows, left, right), of_rows)


@inner_loop
def _list(stage: Any, call: Any, block: int, places: Any, both: Any, of_rows: Any) -> Any:
    """Fills `places` for a block, and returns its tokens that have a LoRA."""
    top, is_gated = block * call.height, stage.op == Op.GATED_PRODUCT
    stride = 8 * _CLAIM if is_gated else 4 * stage.outputs
    y = address_of(both) if is_gated else stage.y + top * stride
    for row in range(min(call.height, call.rows - top)):
        places[_XS, row] = stage.x + (top + row) * stage.inputs * size_of(of_rows(0))
        places[_YS, row] = y + row * stride
    first = last = 0
    if stage.parts and call.adapted:
        first, last = carray(pointer(call.bounds + 8 * block), 2, np.int64)
    tokens = carray(pointer(call.tokens + 16 * first), (last - first, 2), np.int64)
    for at in range(len(tokens)):
        places[_LOWS, at] = call.lows + 4 * (first + at) * MOST_PARTS * call.rank
        places[_ADAPTED_YS, at] = y + (tokens[at, 0] - top) * stride
    return tokens


@inner_loop
def _add_weights(stage: Any, places: Any, area: Any, raw: Any, of_rows: Any) -> None:
    """Column 0 would lie `offset` bytes into a row. The thread will go on at the column `then`."""
    rows, left, right, offset, then = area
    keeps, lines = stage.op == Op.ADD_PRODUCT, stage.inputs * size_of(of_rows(0)) // 4
    bias = carray(pointer(stage.bias + 4 * left), right - left, np.float32)
    places[_BIASES].fill(stage.bias - offset)
    for row in range(rows if keeps and stage.bias else 0):
        sums = carray(pointer(places[_YS, row] + 4 * left), right - left, np.float32)
        for at in range(len(sums)):
            sums[at] += bias[at]
    size, depths = 4 * PANEL * size_of(raw(0)) // size_of(of_rows(0)), -(-lines // _BLOCK_LINES)
    tiles, step, start = -(-rows // TILE_ROWS), GROUP // PANEL * size, address_of(places)
    pace, done = -(-step // tiles), 0
    for depth in range(depths):
        first, last, column = lines * depth // depths, lines * (depth + 1) // depths, left
        count, starts = last - first, _YS if keeps or depth else _BIASES
        while column < right:
            group, within = divmod(column, GROUP)
            panel = stage.weight + (group * lines + first) * step + within // PANEL * size
            columns, coming = min(right - column, GROUP - within), (group + 1) * lines + first
            if column + columns == right:
                coming = left // GROUP * lines + last if last < lines else then // GROUP * lines
            # Each tile fetches its share of the coming lines, so memory is read while it adds.
            for tile in range(tiles):
                row = rows * tile // tiles
                xs, each = start + 8 * row, 8 * BLOCK_ROWS
                listed = (xs, 4 * first, xs + starts * each, xs + _YS * each, offset + 4 * column)
                ahead = stage.weight + coming * step + tile * count * pace
                fields = (*listed, panel, step, size, count, ahead, pace)
                height = rows * (tile + 1) // tiles - row
                done = add_packed_tile(height, columns, fields, raw(0), of_rows(0))
            column += done


@inner_loop
def _gate(stage: Any, both: Any, area: Any, of_rows: Any) -> None:
    top, rows, left, right = area
    for row in range(rows):
        start = stage.y + ((top + row) * stage.outputs + left) * size_of(of_rows(0))
        y = carray(pointer(start), right - left, of_rows)
        for at in range(len(y)):
            gate, up = both[row, 0, at], both[row, 1, at]
            # Below that, `exp` would overflow and SiLU is all but 0. A NaN stays one.
            gate = LEAST_EXPONENT if gate < LEAST_EXPONENT else gate
            y[at] = narrow(gate / (np.float32(1) + exp(-gate)) * up, y)
