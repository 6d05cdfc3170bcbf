"""Where a step of the direct pass goes at 1B's shape, and how near that is to the machine's limits.

It runs the kernels of the layers alone, without the head. Each figure is a median.
"""

import time
from collections import Counter
from collections.abc import Iterator
from functools import cache
from math import prod
from statistics import median
from typing import Any

import numpy as np
import psutil
import torch
from numba import carray

from adapter_cpu.decoder.attention_loops import STEP
from adapter_cpu.decoder.stages import Program, Stage, attending, product
from adapter_cpu.native import primitives, tiles
from adapter_cpu.native.panels import Memory, pack
from adapter_cpu.native.primitives import address_of, pointer, row_dtype
from adapter_cpu.native.records import Op
from benchmarks import page
from benchmarks.large_model import CONFIG

_DTYPE, _BLOCK, _MOST_ROWS = torch.bfloat16, 32, 2048
_WIDTH, _INNER, _HEAD = CONFIG.hidden_size, CONFIG.intermediate_size, CONFIG.head_dim
_KV_HEADS, _LAYERS = CONFIG.num_key_value_heads, CONFIG.num_hidden_layers
_KV_WIDTH = _KV_HEADS * _HEAD
# The outputs and the inputs of each linear layer.
_SHAPES = [
    (_WIDTH + 2 * _KV_WIDTH, _WIDTH),
    (_WIDTH, _WIDTH),
    (2 * _INNER, _WIDTH),
    (_WIDTH, _INNER),
]
_WEIGHTS = _LAYERS * sum(map(prod, _SHAPES))
# Requests, their tokens in this step, their lengths, and how many rounds to run.
_STEPS = {
    "One prompt of 2,048": (1, 2048, 2048, 3),
    "16 prompts of 32": (16, 32, 32, 5),
    "16 streams": (16, 1, 48, 30),
    "One stream": (1, 1, 48, 30),
}
_SHARES = ("Products", "Attention", "The rest")


class _Decoder:
    """Its layers, with one program for each stage."""

    def __init__(self) -> None:
        wide, narrow = (
            lambda width, dtype=dtype: torch.randn(_MOST_ROWS, width).to(dtype)
            for dtype in (torch.float32, row_dtype(_DTYPE))
        )
        self._residual, self._record = wide(_WIDTH), np.zeros(1, STEP)
        self._caches = torch.zeros(_LAYERS, 64, _KV_HEADS, _BLOCK, 2 * _HEAD, dtype=_DTYPE)
        buffers = (wide(_WIDTH + 2 * _KV_WIDTH), narrow(_WIDTH), narrow(_WIDTH), narrow(_INNER))
        self._memory = Memory(2**28)
        self._programs = [
            (share, Program(stages, _DTYPE), stages[0].x)
            for layer in range(_LAYERS)
            for share, stages in self._layer(layer, *buffers)
        ]

    def _layer(self, layer: int, *buffers: torch.Tensor) -> Iterator[tuple[str, list[Stage]]]:
        (qkv, normed, mixed, gated), residual = buffers, self._residual
        ones, angles = torch.ones(_WIDTH, dtype=_DTYPE), torch.rand(_MOST_ROWS, _HEAD).to(_DTYPE)
        norm = Stage(Op.NORM, residual, normed, ones, parts=range(1), head=_WIDTH, epsilon=1e-5)
        heads = range((_WIDTH + _KV_WIDTH) // _HEAD)
        yield "The rest", [norm]
        yield "Products", self._linear(0, Op.PRODUCT, normed, qkv)
        yield "The rest", [Stage(Op.ROTATE, qkv, qkv, angles, parts=heads, head=_HEAD)]
        step = torch.from_numpy(self._record.view(np.int64))
        yield "Attention", attending(qkv, mixed, step, layer)
        yield "Products", self._linear(1, Op.ADD_PRODUCT, mixed, residual)
        yield "The rest", [norm]
        yield "Products", self._linear(2, Op.GATED_PRODUCT, normed, gated)
        yield "Products", self._linear(3, Op.ADD_PRODUCT, gated, residual)

    def _linear(self, number: int, op: Op, x: torch.Tensor, y: torch.Tensor) -> list[Stage]:
        return product(op, x, y, pack(_random(*_SHAPES[number]), self._memory), None)

    def step(self, requests: int, new: int, length: int) -> Counter[str]:
        """The seconds of each share."""
        blocks, rows = -(-length // _BLOCK), requests * new
        starts = np.arange(requests + 1, dtype=np.int32) * new
        lengths = np.full(requests, length, np.int32)
        tables = np.arange(requests * blocks, dtype=np.int32)
        positions = np.tile(np.arange(length - new, length), requests)
        slots = positions + np.arange(requests).repeat(new) * blocks * _BLOCK
        places = np.stack([np.arange(rows), np.zeros(rows, np.int64)], axis=1)
        caches = np.array([cache.data_ptr() for cache in self._caches])
        at = [each.ctypes.data for each in (starts, lengths, tables, slots, places, caches)]
        strides = [_DTYPE.itemsize * stride for stride in self._caches.stride()[1:3]]
        heads = (_KV_HEADS, _WIDTH // _KV_WIDTH, _BLOCK, _HEAD, _HEAD**-0.5)
        self._record[0] = (requests, *at[:3], 4 * blocks, at[3], rows, *at[4:], *strides, *heads)
        seconds = Counter[str]()
        self._residual[:rows].normal_()
        for share, program, x in self._programs:
            started = time.perf_counter()
            program.run(x[:rows], torch.from_numpy(positions))
            seconds[share] += time.perf_counter() - started
        return seconds


@cache
def _random(outputs: int, inputs: int) -> torch.Tensor:
    return (0.02 * torch.randn(outputs, inputs)).to(_DTYPE)


def _in_team(body: Any, *fields: int) -> float:
    call, started = np.array(fields, np.int64), time.perf_counter()
    primitives.run_in_team(body.address, call.ctypes.data, torch.get_num_threads(), 0)
    return time.perf_counter() - started


def _limits() -> tuple[float, float]:
    """Multiplications per second of a tile in the first cache, and bytes per second of a sum."""
    raw, of_rows = (primitives.RAW_TYPES[each] for each in (_DTYPE, row_dtype(_DTYPE)))
    columns, lines = tiles.GROUP, 96

    def multiply(call: Any) -> None:
        own, rows = np.zeros(2**14, np.float32), np.empty(tiles.TILE_ROWS, np.int64)
        rows.fill(address_of(own))
        listed, panel = address_of(rows), (address_of(own) + 1024, 4 * columns, 64)
        fields = (listed, 0, listed, listed, 512, *panel, lines, panel[0], 0)
        for _ in range(call[0]):
            tiles.add_packed_tile(tiles.TILE_ROWS, columns, fields, raw(0), of_rows(0))
        call[1] = int(own[128]) + rows[0]

    def read(call: Any) -> None:
        share, total = call[1] // primitives.thread_count(), 0
        words = carray(
            pointer(call[0] + 8 * share * primitives.thread_number()), (8, share // 8), np.int64
        )
        # Memory delivers more to several streams than to one.
        for at in range(words.shape[1]):
            for stream in range(8):
                total += words[stream, at]
        call[2] = total

    bodies = [primitives.cfunc("void(CPointer(int64))")(body) for body in (multiply, read)]
    memory, repeats = Memory().take(2**31).fill_(1), 500_000
    each = tiles.TILE_ROWS * columns * lines * 4 // row_dtype(_DTYPE).itemsize
    products = repeats * each * torch.get_num_threads()
    return (
        max(products / _in_team(bodies[0], repeats, 0) for _ in range(5)),
        max(len(memory) / _in_team(bodies[1], memory.data_ptr(), 2**28, 0) for _ in range(9)),
    )


def run() -> list[str]:
    torch.set_num_threads(psutil.cpu_count())
    (peak, bandwidth), decoder, rows = _limits(), _Decoder(), []
    for case, (*shape, rounds) in _STEPS.items():
        steps = [decoder.step(*shape) for _ in range(rounds)]
        total = median(each.total() for each in steps)
        shares = [median(each[share] / each.total() for each in steps) for share in _SHARES]
        reached = (_WEIGHTS * shape[0] * shape[1] / peak, _WEIGHTS * _DTYPE.itemsize / bandwidth)
        cells = (*shares, *(seconds / (total * shares[0]) for seconds in reached))
        rows.append([case, f"{1000 * total:.0f}", *(f"{cell:.1%}" for cell in cells)])
    headings = ["Step", "ms", *_SHARES, "Of peak arithmetic", "Of memory speed"]
    limits = f"The limits were {2 * peak / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s."
    return [page.table(headings, rows), limits]
