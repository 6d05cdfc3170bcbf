"""LoRAs within the compiled product: `a @ x` comes before it, and B is added to each of its pieces.

So a piece of the output gets its LoRAs while it is still in the processor's first cache.
"""

from typing import Any

import numpy as np
from numba import carray

from adapter_cpu.lora.loops import PART, add_product, same_adapter
from adapter_cpu.native.primitives import address_of, inner_loop, pointer, size_of, take_next
from adapter_cpu.native.tiles import GROUP, PANEL, TILE_ROWS, add_packed_tile

# A fused QKV has the most.
MOST_PARTS = 3


@inner_loop
def shrink(stage: Any, call: Any, counter: int, raw: Any, of_rows: Any) -> None:
    """Fills the call's `lows`. A thread takes a few tokens of one adapter at a time."""
    tokens = carray(pointer(call.tokens), (call.adapted, 2), np.int64)
    lows = carray(pointer(call.lows), (call.adapted, MOST_PARTS, call.rank), np.float32)
    places = np.empty((2, TILE_ROWS), np.int64)
    mine, item, first = take_next(counter), 0, 0
    while first < call.adapted:
        last = same_adapter(tokens, first)
        if item == mine:
            parts = _parts(stage, tokens[first, 1])
            for at in range(len(parts)):
                _shrink_part(
                    stage, parts[at], tokens[first:last], lows[first:last, at], places, raw, of_rows
                )
            mine = take_next(counter)
        first, item = last, item + 1


@inner_loop
def _shrink_part(
    stage: Any, part: Any, tokens: Any, lows: Any, places: Any, raw: Any, of_rows: Any
) -> None:
    for row in range(len(tokens)):
        places[0, row] = stage.x + tokens[row, 0] * stage.inputs * size_of(of_rows(0))
        places[1, row] = address_of(lows[row])
        carray(pointer(places[1, row]), part.rank + -part.rank % PANEL, np.float32).fill(0)
    xs, ys = address_of(places[0]), address_of(places[1])
    add_product(len(tokens), xs, stage.inputs, ys, part.rank, part.a, raw(0), of_rows(0))


@inner_loop
def expand(stage: Any, call: Any, tokens: Any, lists: Any, area: Any, raw: Any) -> None:
    """Adds `b @ low` to some columns of these tokens' rows.

    `lists` has the addresses of two lists, the tokens' lows and their rows. Column 0 would lie
    `offset` bytes into a row. The thread will probably go on `leap` columns further.
    """
    (lows, ys), (left, right, offset, leap) = lists, area
    line, first = PANEL * size_of(raw(0)), 0
    while first < len(tokens):
        last, parts = same_adapter(tokens, first), _parts(stage, tokens[first, 1])
        for at in range(len(parts)):
            part, rows = parts[at], ys + 8 * first
            column, end = max(left, part.column), min(right, part.column + part.width)
            stride = part.rank * line
            while part.rank and column < end:
                panel = part.b + (column - part.column) // PANEL * stride
                listed = (lows + 8 * first, 4 * at * call.rank, rows, rows, offset + 4 * column)
                ahead = (panel + leap // PANEL * stride, GROUP // PANEL * line)
                fields = (*listed, panel, line, stride, part.rank, *ahead)
                column += add_packed_tile(last - first, end - column, fields, raw(0), np.float32(0))
        first = last


@inner_loop
def _parts(stage: Any, table: int) -> Any:
    return carray(pointer(table), stage.first_part + stage.parts, PART)[stage.first_part :]
