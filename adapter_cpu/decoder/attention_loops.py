"""Compiled causal attention over a paged KV cache. Whoever fills `STEP` checks the addresses.

For each KV head, a block holds its keys as `[head, tokens]` and then its values as
`[tokens, head]`. So both are panels as they lie.
"""

from typing import Any

import numpy as np
from numba import carray

from adapter_cpu.native.primitives import (
    address_of,
    borrowed,
    convert,
    exp,
    inner_loop,
    narrow,
    pointer,
    size_of,
    take_next,
    thread_count,
    thread_number,
)
from adapter_cpu.native.tiles import GROUP, PANEL, TILE_ROWS, add_plain_tile

# `starts`, `lengths` and `tables` are vLLM's, in int32, and `slots` in int64. `caches` lists the
# layers' addresses. A `group` is the query heads of one KV head. Strides are in bytes.
#
# `places` has two numbers for each token: its row of x and y, and null or the address of its kept
# keys and values, one layer after another. A token that has a row writes them there. One whose row
# is -1 reads them, and gets no output. Those come first in their request.
_FIELDS = (
    *("requests", "starts", "lengths", "tables", "table_stride", "slots", "tokens", "places"),
    *("caches", "block_stride", "head_stride", "kv_heads", "group", "block", "head"),
)
STEP = np.dtype([*((name, np.int64) for name in _FIELDS), ("scale", np.float64)])
_MOST_TILES = 16


@inner_loop
def store(stage: Any, raw: Any) -> None:
    """This thread's share of the tokens' keys and values goes into the cache."""
    call = carray(pointer(stage.weight), 1, STEP)[0]
    places = carray(pointer(call.places), (call.tokens, 2), np.int64)
    slots = carray(pointer(call.slots), call.tokens, np.int64)
    thread, threads = thread_number(), thread_count()
    spare = np.empty(stage.inputs - stage.outputs, raw)
    for token in range(call.tokens * thread // threads, call.tokens * (thread + 1) // threads):
        row, kept = places[token]
        address = kept + stage.first_part * spare.nbytes if kept else address_of(spare)
        if row >= 0:
            computed = carray(pointer(stage.x + 4 * row * stage.inputs), stage.inputs, np.float32)
            convert(computed[stage.outputs :], carray(pointer(address), len(spare), raw))
        if slots[token] >= 0:
            _place(stage, call, address, slots[token], raw)


@inner_loop
def _place(stage: Any, call: Any, address: int, slot: int, raw: Any) -> None:
    heads = carray(pointer(address), (2, call.kv_heads, call.head), raw)
    block, within = divmod(slot, call.block)
    for kv_head in range(call.kv_heads):
        start = _cache(stage, call, kv_head) + block * call.block_stride
        keys = carray(pointer(start), (call.head, call.block), raw)
        values = carray(pointer(start + keys.nbytes), (call.block, call.head), raw)
        for at in range(call.head):
            keys[at, within] = heads[0, kv_head, at]
        for at in range(call.head):
            values[within, at] = heads[1, kv_head, at]


@inner_loop
def _cache(stage: Any, call: Any, kv_head: int) -> Any:
    caches = carray(pointer(call.caches), stage.first_part + 1, np.int64)
    return caches[stage.first_part] + kv_head * call.head_stride


@inner_loop
def attend(stage: Any, counter: int, raw: Any, of_y: Any) -> None:
    """A tile is a few queries of one request and KV head. In a long step, a claim has several."""
    call = carray(pointer(stage.weight), 1, STEP)[0]
    starts = carray(pointer(call.starts), call.requests + 1, np.int32)
    lengths = carray(pointer(call.lengths), call.requests, np.int32)
    places = carray(pointer(call.places), (call.tokens, 2), np.int64)
    longest = max(lengths.max(), starts[-1]) + PANEL
    rows, scores = (
        np.empty((2, TILE_ROWS, call.head), np.float32),
        np.empty(TILE_ROWS * longest, np.float32),
    )
    scratch = (rows, scores, np.empty((3, TILE_ROWS), np.int64))
    claimed = TILE_ROWS * min(1 + call.tokens // (16 * thread_count()), _MOST_TILES)
    mine, item = take_next(counter), 0
    for request in range(call.requests):
        first, end = np.int64(starts[request]), np.int64(starts[request + 1])
        # With this, a token's row gives the number of keys that it sees.
        shift = max(lengths[request] - end, -first) + 1
        while first < end and places[first, 0] < 0:
            first += 1
        claims = -(-(end - first) * call.group // claimed)
        while mine < item + claims * call.kv_heads:
            kv_head, claim = divmod(mine - item, claims)
            start = first * call.group + claim * claimed
            last = min(start + claimed, end * call.group)
            for top in range(start, last, TILE_ROWS):
                tile = (request, kv_head, top, min(TILE_ROWS, last - top), shift)
                _attend(stage, call, tile, scratch, raw, of_y)
            mine = take_next(counter)
        item += claims * call.kv_heads


@inner_loop
def _attend(stage: Any, call: Any, tile: Any, scratch: Any, raw: Any, of_y: Any) -> None:
    """Query i of the tile is number `(top + i) % group` of the token `(top + i) // group`."""
    request, kv_head, top, height, shift = tile
    rows, scores, places = borrowed(scratch[0]), borrowed(scratch[1]), borrowed(scratch[2])
    like, seen = raw(0), (top + height - 1) // call.group + shift
    size, padded = size_of(like), seen + -seen % PANEL
    scores[: height * padded] = 0
    rows[1].fill(0)
    for row in range(height):
        query = _head(call, stage.x, stage.inputs, kv_head, top + row, np.float32)
        for at in range(call.head):
            rows[0, row, at] = query[at] * np.float32(call.scale)
        places[0, row], places[2, row] = address_of(rows[0, row]), address_of(rows[1, row])
        places[1, row] = address_of(scores) + 4 * row * padded
    queries, weights, sums = address_of(places[0]), address_of(places[1]), address_of(places[2])
    blocks = -(-seen // call.block)
    table = carray(pointer(call.tables + request * call.table_stride), blocks, np.int32)
    cache, half = _cache(stage, call, kv_head), call.block * call.head * size
    line, wide = PANEL * size, np.float32(0)

    for block in range(blocks):
        keys, first = cache + table[block] * call.block_stride, block * call.block
        ahead = (
            cache + table[(block + 1) % blocks] * call.block_stride + half * (block == blocks - 1)
        )
        column, columns = 0, min(call.block, seen - first)
        while column < columns:
            panel = (keys + column * size, call.block * size, line, call.head)
            fetched = (ahead + column * call.head * size, min(call.block, GROUP) * size)
            listed = (queries, 0, weights, weights, 4 * (first + column))
            column += add_plain_tile(height, columns - column, listed + panel + fetched, like, wide)
    for row in range(height):
        _weigh(scores[row * padded : (row + 1) * padded], (top + row) // call.group + shift)
    for block in range(blocks):
        values, first = cache + table[block] * call.block_stride + half, block * call.block
        ahead = cache + table[min(block + 1, blocks - 1)] * call.block_stride + half
        column = 0
        while column < call.head:
            panel = (values + column * size, call.head * size, line, min(call.block, seen - first))
            fetched = (ahead + column * call.block * size, min(call.head, GROUP) * size)
            listed = (weights, 4 * first, sums, sums, 4 * column)
            column += add_plain_tile(
                height, call.head - column, listed + panel + fetched, like, wide
            )

    for row in range(height):
        share = np.float32(1) / _total(scores[row * padded : (row + 1) * padded])
        output = _head(call, stage.y, stage.outputs, kv_head, top + row, of_y)
        for at in range(call.head):
            output[at] = narrow(rows[1, row, at] * share, output)


@inner_loop
def _head(call: Any, start: int, width: int, kv_head: int, number: int, raw: Any) -> Any:
    token, within = divmod(number, call.group)
    row = carray(pointer(call.places), (call.tokens, 2), np.int64)[token, 0]
    heads = carray(
        pointer(start + row * width * size_of(raw(0))), (call.kv_heads, call.group, call.head), raw
    )
    return heads[kv_head, within]


@inner_loop
def _weigh(scores: Any, seen: int) -> None:
    """Softmax over the first `seen`, without its division. The rest become 0."""
    scores[seen:] = scores[0]
    # As integers that have the floats' order, since only those are compared several at a time.
    bits, highest = scores.view(np.int32), np.int32(-(2**31))
    for at in range(len(bits)):
        highest = max(highest, _in_order(bits[at]))
    largest = np.int32(_in_order(highest)).view(np.float32)
    for at in range(len(scores)):
        scores[at] = exp(scores[at] - largest)
    scores[seen:] = 0


@inner_loop
def _in_order(bits: Any) -> Any:
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@inner_loop
def _total(weights: Any) -> Any:
    total = np.float32(0)
    for at in range(len(weights)):
        total += weights[at]
    return total
