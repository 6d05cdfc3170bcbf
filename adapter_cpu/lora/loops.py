"""The compiled loops of the CPU LoRA kernel. They take addresses, which `kernel.py` checks."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import carray

from adapter_cpu.native.primitives import (
    RAW_TYPES,
    address_of,
    compile_for_team,
    convert,
    inner_loop,
    pointer,
    row_dtype,
    size_of,
    source_digest,
    take_next,
)
from adapter_cpu.native.tiles import GROUP, PANEL, TILE_ROWS, add_packed_tile

# Adds `b @ a @ x` to the `width` columns of y from `column`. Both factors are packed in panels. A
# rank of 0 means that the adapter leaves this part of the layer alone.
PART = np.dtype([(name, np.int64) for name in ("a", "b", "rank", "column", "width")])
# One layer's work. `tokens` points to `[count, 2]`: a row of x and y, and its adapter's `PART`s.
# The team shares `counter`, which points to a 0.
CALL_FIELDS = (
    *("x", "x_stride", "inputs", "y", "y_stride", "outputs"),
    *("first_part", "parts", "tokens", "count", "counter"),
)
# An adapter's panels lie in the order of their use, so the next ones are this far ahead.
_AHEAD_BYTES = 4096


@cache
def thread_body(dtype: torch.dtype, y_dtype: torch.dtype) -> Any:
    """A C function that each thread of an OpenMP team runs, on the address of `CALL_FIELDS`."""
    raw, of_rows, of_y = (RAW_TYPES[each] for each in (dtype, row_dtype(dtype), y_dtype))
    sources = source_digest()

    def run_share(call: Any) -> None:
        _ = sources
        _run_share(carray(call, 11), raw, of_rows, of_y)

    return compile_for_team(run_share)


@inner_loop
def _run_share(call: Any, raw: Any, of_rows: Any, of_y: Any) -> None:
    """x and the factors have the type `raw`, and A is packed for rows of the type `of_rows`.

    A thread takes one part at a time, for a few tokens of one adapter.
    """
    x, x_stride, inputs, y, y_stride, outputs, first_part, parts, tokens, count, counter = call
    tokens, places = (
        carray(pointer(tokens), (count, 2), np.int64),
        np.empty((3, TILE_ROWS), np.int64),
    )
    own_x, wide_y = np.empty((TILE_ROWS, inputs + 1), of_rows), _rows(outputs)
    size, mine, item, first = size_of(of_y(0)), take_next(counter), 0, 0
    while first < count:
        table, last = tokens[first, 1], same_adapter(tokens, first)
        while mine < item + parts:
            part = carray(pointer(table), first_part + parts, PART)[first_part + mine - item]
            if part.rank:
                for row in range(last - first):
                    places[0, row] = x + tokens[first + row, 0] * x_stride
                    places[2, row] = y + tokens[first + row, 0] * y_stride + part.column * size
                scratch = (own_x, _rows(part.rank), wide_y)
                _add_part(part, last - first, places, scratch, raw, of_y)
            mine = take_next(counter)
        first, item = last, item + parts


@inner_loop
def same_adapter(tokens: Any, first: int) -> int:
    """The end of the tile that starts at this token."""
    last = first + 1
    while last < min(len(tokens), first + TILE_ROWS) and tokens[last, 1] == tokens[first, 1]:
        last += 1
    return last


@inner_loop
def _rows(width: int) -> Any:
    return np.empty((TILE_ROWS, width + -width % PANEL), np.float32)


@inner_loop
def _add_part(part: Any, rows: int, places: Any, scratch: Any, raw: Any, of_y: Any) -> None:
    """`y += b @ a @ x`, summed in float32 and rounded once.

    `places` lists the rows of x, of `a @ x` and of y. Rows that a tile cannot take are copied.
    """
    own_x, low, wide_y = scratch
    inputs = own_x.shape[1] - 1
    copies_x = size_of(raw(0)) != own_x.itemsize or inputs * own_x.itemsize % 4 != 0
    copies_y = size_of(of_y(0)) != 4 or part.width % PANEL != 0
    low.fill(0)
    for row in range(rows):
        places[1, row] = address_of(low[row])
        if copies_x:
            convert(carray(pointer(places[0, row]), inputs, raw), own_x[row])
            own_x[row, inputs], places[0, row] = 0, address_of(own_x[row])
    xs, lows, ys = address_of(places[0]), address_of(places[1]), address_of(places[2])
    add_product(rows, xs, inputs, lows, part.rank, part.a, raw(0), own_x[0, 0])
    for row in range(rows if copies_y else 0):
        convert(carray(pointer(places[2, row]), part.width, of_y), wide_y[row])
        places[0, row] = address_of(wide_y[row])
    add_product(
        rows, lows, part.rank, xs if copies_y else ys, part.width, part.b, raw(0), low[0, 0]
    )
    for row in range(rows if copies_y else 0):
        convert(wide_y[row, : part.width], carray(pointer(places[2, row]), part.width, of_y))


@inner_loop
def add_product(
    rows: int, xs: int, inputs: int, ys: int, outputs: int, first: int, like: Any, row_like: Any
) -> None:
    together, column = 4 // size_of(row_like), 0
    line, lines = PANEL * together * size_of(like), -(-inputs // together)
    while column < outputs:
        panel, steps = first + column // PANEL * lines * line, (line, lines * line)
        pace = min(-((column - outputs) // PANEL), GROUP // PANEL) * line
        fields = (xs, 0, ys, ys, 4 * column, panel, *steps, lines, panel + _AHEAD_BYTES, pace)
        column += add_packed_tile(rows, outputs - column, fields, like, row_like)
