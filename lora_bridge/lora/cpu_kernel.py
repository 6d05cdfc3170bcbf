"""LoRA on a CPU: one fused, threaded call for each layer that some token's adapter changes.

The loops read each adapter's own tensors, so there are no slots to fill and nothing is padded to
another adapter's rank or token count. Needs torch and Numba.
"""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from adapter_commons.worker.native import run_in_team
from lora_bridge.factors import Factors
from lora_bridge.lora.cpu_loops import CALL_FIELDS, PART, RANK_STEP, thread_body

# `[count, 2]`: a row, and the address of its adapter's table.
Tokens = NDArray[np.int64]


@dataclass(frozen=True)
class Layer:
    """A linear layer whose output is one part, or several side by side as in a fused QKV."""

    # Parts are numbered through the whole model.
    first_part: int
    inputs: int
    widths: tuple[int, ...]


class PackedLora:
    """An adapter's factors as the loops read them. `factors` has one entry per part of a layer."""

    def __init__(
        self, factors: Mapping[Layer, Sequence[Factors | None]], parts: int, dtype: torch.dtype
    ) -> None:
        self.table = np.zeros(parts, PART)
        self.first_parts: set[int] = set()
        # Keeps alive what `table` points to.
        self._tensors: list[torch.Tensor] = []
        for layer, given in factors.items():
            for at, (part, width) in enumerate(zip(given, layer.widths, strict=True)):
                if part is None:
                    continue
                rank = len(part.a)
                assert (part.a.shape, part.b.shape) == ((rank, layer.inputs), (width, rank))
                # Copies, since vLLM's tensors may be a view of the file, which can change.
                a, bt = (_in_whole_steps(factor, dtype) for factor in (part.a, part.b.T))
                self._tensors += (a, bt)
                entry = (a.data_ptr(), bt.data_ptr(), len(a), sum(layer.widths[:at]), width)
                self.table[layer.first_part + at] = entry
                self.first_parts.add(layer.first_part)


class Kernel:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._body = thread_body(dtype).address
        self._call = (ctypes.c_int64 * len(CALL_FIELDS))()
        self.plan([], {})

    def plan(self, token_ids: Sequence[int], loras: Mapping[int, PackedLora]) -> None:
        """Group a step's tokens by adapter. Row i has the adapter `token_ids[i]`, or none if 0."""
        ids = np.asarray(token_ids, np.int64)
        rows = np.argsort(ids, kind="stable")[np.count_nonzero(ids <= 0) :]
        present, counts = np.unique(ids[rows], return_counts=True)
        # Kept, since the tokens hold their addresses.
        self._loras = [loras[lora_id] for lora_id in present.tolist()]
        tables = np.array([lora.table.ctypes.data for lora in self._loras], np.int64)
        self._tokens = np.stack([rows, tables.repeat(counts)], axis=1)
        self._tokens_at, self._rows = self._tokens.ctypes.data, len(ids)
        self._adapted = set().union(*(lora.first_parts for lora in self._loras))
        self._threads = min(len(rows), torch.get_num_threads())

    def planned(self, rows: int, only: NDArray[np.int64] | None = None) -> Tokens:
        """For loops that call `add_loras` on the step's `rows`, or `only` on these, in order."""
        assert not len(self._tokens) or rows >= self._rows
        if only is None:
            return self._tokens
        tokens = self._tokens[np.isin(self._tokens[:, 0], only)]
        tokens[:, 0] = np.searchsorted(only, tokens[:, 0])
        return tokens

    def add(self, y: torch.Tensor, x: torch.Tensor, layer: Layer) -> None:
        """`y[row] += b @ a @ x[row]` with each planned row's own factors, in place.

        y: `[tokens, sum of widths]`; x: `[tokens, inputs]`. Other rows are not touched.
        """
        if layer.first_part not in self._adapted:
            return
        if y.dtype != self._dtype or y.stride(1) != 1:
            delta = torch.zeros(y.shape, dtype=self._dtype)
            self.add(delta, x, layer)
            y.add_(delta)
            return
        if x.dtype != self._dtype or x.stride(1) != 1:
            x = x.to(self._dtype).contiguous()
        (rows, inputs), outputs, size = x.shape, sum(layer.widths), self._dtype.itemsize
        assert rows >= self._rows and inputs == layer.inputs and y.shape == (rows, outputs)
        self._call[:] = [
            *(x.data_ptr(), x.stride(0) * size, inputs, y.data_ptr(), y.stride(0) * size, outputs),
            *(layer.first_part, len(layer.widths), self._tokens_at, len(self._tokens)),
        ]
        run_in_team(self._body, self._call, self._threads, 0)


def _in_whole_steps(factor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    rank, width = factor.shape
    padded = torch.zeros(rank + -rank % RANK_STEP, width, dtype=dtype)
    # With a third dimension, torch copies a transposed matrix on all its threads.
    padded[None, :rank].copy_(factor[None])
    return padded
