"""LoRA on a CPU: one fused, threaded call for each layer that some token's adapter changes.

The loops read each adapter's own tensors, so there are no slots to fill and nothing is padded to
another adapter's rank or token count. Needs torch and Numba.
"""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from io import BufferedReader, BytesIO
from typing import BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray

from adapter_cpu.lora.factors import Layer, LayerFactors
from adapter_cpu.lora.loops import CALL_FIELDS, PART, thread_body
from adapter_cpu.native.panels import Memory, pack_all
from adapter_cpu.native.primitives import row_dtype, run_in_team


@dataclass(frozen=True)
class Plan:
    # `[count, 2]`: a row, and the address of its adapter's table.
    tokens: NDArray[np.int64]
    # The highest among them.
    rank: int


class PackedLora:
    """An adapter's factors as the loops read them. The model has `parts` parts in all."""

    def __init__(self, factors: LayerFactors, parts: int, dtype: torch.dtype) -> None:
        self.table = np.zeros(parts, PART)
        self.first_parts: set[int] = set()
        found = []
        for layer, given in factors.items():
            for at, (part, width) in enumerate(zip(given, layer.widths, strict=True)):
                if part is not None:
                    rank = len(part.a)
                    assert (part.a.shape, part.b.shape) == ((rank, layer.inputs), (width, rank))
                    found.append((layer.first_part + at, part, sum(layer.widths[:at]), width))
                    self.first_parts.add(layer.first_part)
        # `a @ x` stays in float32.
        pairs = (((part.a, row_dtype(dtype)), (part.b, torch.float32)) for _, part, *_ in found)
        # `table` points into them.
        self._panels = pack_all([each for pair in pairs for each in pair], dtype)
        for at, (number, part, column, width) in enumerate(found):
            a, b = self._panels[2 * at : 2 * at + 2]
            self.table[number] = (a.data_ptr(), b.data_ptr(), len(part.a), column, width)
        self.rank = int(self.table["rank"].max(initial=0))

    def save(self, stream: BinaryIO) -> None:
        """Only the same code can read it, for the same layers, dtype and instruction set."""
        size = sum(panels.nbytes for panels in self._panels)
        # Into a file, NumPy would write by itself and pass over some errors.
        header = BytesIO()
        np.save(header, self._moved(self.table, -self._panels[0].data_ptr() if size else 0))
        np.save(header, np.array([size, *sorted(self.first_parts)], np.int64))
        stream.write(header.getvalue())
        for panels in self._panels:
            stream.write(panels.view(torch.uint8).numpy().data)

    def restore(self, stream: BufferedReader) -> None:
        """Becomes what was saved."""
        table, (size, *first_parts) = np.load(stream), np.load(stream).tolist()
        panels = Memory().take(size)
        read = stream.readinto(panels.numpy().data)
        assert (read, table.shape) == (size, self.table.shape)
        self._panels, self.first_parts = [panels], set(first_parts)
        self.table, self.rank = self._moved(table, panels.data_ptr()), int(table["rank"].max())

    @staticmethod
    def _moved(table: NDArray[np.void], distance: int) -> NDArray[np.void]:
        moved = table.copy()
        for factor in ("a", "b"):
            moved[factor][table["rank"] > 0] += distance
        return moved


class Kernel:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._bodies = {of_y: thread_body(dtype, of_y).address for of_y in (dtype, torch.float32)}
        self._call = (ctypes.c_int64 * len(CALL_FIELDS))()
        self._counter = ctypes.c_int64()
        self.plan([], {})

    def hold(self, factors: LayerFactors, parts: int) -> PackedLora:
        """A LoRA in the form that `plan` takes."""
        return PackedLora(factors, parts, self._dtype)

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

    def planned(self, rows: int, only: NDArray[np.int64] | None = None) -> Plan:
        """For other loops, which run on the step's `rows`, or `only` on these, in order."""
        assert not len(self._tokens) or rows >= self._rows
        tokens = self._tokens
        if only is not None and len(tokens):
            tokens = tokens[np.isin(tokens[:, 0], only)]
            tokens[:, 0] = np.searchsorted(only, tokens[:, 0])
        return Plan(tokens, max((lora.rank for lora in self._loras), default=0))

    def changes(self, layer: Layer) -> bool:
        return layer.first_part in self._adapted

    def add(self, y: torch.Tensor, x: torch.Tensor, layer: Layer) -> None:
        """`y[row] += b @ a @ x[row]` with each planned row's own factors, in place.

        y: `[tokens, sum of widths]`; x: `[tokens, inputs]`. Other rows are not touched.
        """
        if not self.changes(layer):
            return
        if y.dtype not in self._bodies or y.stride(1) != 1:
            delta = torch.zeros(y.shape, dtype=self._dtype)
            self.add(delta, x, layer)
            y.add_(delta)
            return
        if x.dtype != self._dtype or x.stride(1) != 1:
            x = x.to(self._dtype).contiguous()
        (rows, inputs), outputs = x.shape, sum(layer.widths)
        assert rows >= self._rows and inputs == layer.inputs and y.shape == (rows, outputs)
        self._call[:] = [
            *(x.data_ptr(), x.stride(0) * x.itemsize, inputs),
            *(y.data_ptr(), y.stride(0) * y.itemsize, outputs),
            *(layer.first_part, len(layer.widths), self._tokens_at, len(self._tokens)),
            ctypes.addressof(self._counter),
        ]
        self._counter.value = 0
        run_in_team(self._bodies[y.dtype], self._call, torch.get_num_threads(), 0)
