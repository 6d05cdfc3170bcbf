"""Packs matrices into the panels that `add_packed_tile` reads."""

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np
import torch
from numba import carray

from adapter_cpu.native.primitives import (
    RAW_TYPES,
    compile_for_team,
    inner_loop,
    narrow,
    pointer,
    row_dtype,
    run_in_team,
    source_digest,
    thread_count,
    thread_number,
    widen,
)
from adapter_cpu.native.tiles import GROUP, HAS_AVX512, PANEL

_CACHE_LINE = 64


class Memory:
    """Hands out bytes in order, from blocks that have at least this size."""

    def __init__(self, block_bytes: int = 0) -> None:
        self._block_bytes, self._left = block_bytes, torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> torch.Tensor:
        if len(self._left) < size + _CACHE_LINE:
            # Unlike torch, NumPy asks for huge pages, which are quicker to get and to read.
            block = np.empty(max(size + _CACHE_LINE, self._block_bytes), np.uint8)
            self._left = torch.from_numpy(block)
        aligned = self._left[-self._left.data_ptr() % _CACHE_LINE :]
        self._left = aligned[size:]
        return aligned[:size]


def pack(weight: torch.Tensor, memory: Memory | None = None) -> torch.Tensor:
    """A layer's own weight, in groups of panels."""
    return pack_all([(weight, row_dtype(weight.dtype))], weight.dtype, memory, GROUP)[0]


def as_rows(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`[rows, inputs]` as the tiles take it for weights of `dtype` that `pack` has packed."""
    x = x.to(row_dtype(dtype)).contiguous()
    return torch.nn.functional.pad(x, (0, 1)) if x.shape[1] * x.itemsize % 4 else x


def pack_all(
    matrices: Sequence[tuple[torch.Tensor, torch.dtype]],
    dtype: torch.dtype,
    memory: Memory | None = None,
    width: int = PANEL,
) -> list[torch.Tensor]:
    """Each `[outputs, inputs]` as `[outputs / width, lines, width, inputs of a line]`, with zeros.

    A matrix comes with the dtype of the rows that it will meet. The copies lie one behind another.
    """
    if not matrices:
        return []
    given = matrices[0][0].dtype
    weights = [weight.to(given).contiguous() for weight, _ in matrices]
    shapes = [_shape.py_func(*each.shape, width, 4 // rows.itemsize) for each, rows in matrices]
    sizes = list(map(prod, shapes))
    aligned = (memory or Memory()).take(sum(sizes) * dtype.itemsize)
    packed = list(map(torch.Tensor.view, torch.split(aligned.view(dtype), sizes), shapes))
    call = [len(weights)]
    for weight, panels in zip(weights, packed, strict=True):
        call += (weight.data_ptr(), *weight.shape, panels.data_ptr(), *panels.shape[2:])
    fields = np.array(call, np.int64)
    run_in_team(_thread_body(given, dtype).address, fields.ctypes.data, torch.get_num_threads(), 0)
    return packed


@inner_loop
def _shape(outputs: int, inputs: int, width: int, together: int) -> tuple[int, int, int, int]:
    return -(-outputs // width), -(-inputs // together), width, together


@cache
def _thread_body(given: torch.dtype, dtype: torch.dtype) -> Any:
    of_source, raw, sources = RAW_TYPES[given], RAW_TYPES[dtype], source_digest()
    # AVX2 widens bfloat16 more quickly if outputs i and i + 8 share a word.
    ways = 2 if dtype == torch.bfloat16 and not HAS_AVX512 else 1

    def run_share(call: Any) -> None:
        _ = sources
        matrices = carray(call, 1 + 6 * call[0])[1:].reshape(-1, 6)
        for source, outputs, inputs, target, width, together in matrices:
            weight = carray(pointer(source), (outputs, inputs), of_source)
            panels = carray(pointer(target), _shape(outputs, inputs, width, together), raw)
            for at in range(thread_number(), len(panels), thread_count()):
                _fill(panels[at], weight[at * width : (at + 1) * width], ways)

    return compile_for_team(run_share)


@inner_loop
def _fill(panel: Any, rows: Any, ways: int) -> None:
    _, width, together = panel.shape
    if rows.size < panel.size:
        panel.fill(0)
    for output in range(len(rows)):
        lane, row = output * ways % width + output * ways // width, rows[output]
        for within in range(together):
            for line in range(-((within - len(row)) // together)):
                panel[line, lane, within] = narrow(widen(row[line * together + within]), panel)
