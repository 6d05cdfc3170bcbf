"""Describes work for `stage_loops.py` in tensors, and runs it. Needs torch and Numba."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from adapter_cpu.decoder.stage_loops import thread_body
from adapter_cpu.linear.lora_loops import MOST_PARTS
from adapter_cpu.linear.product_loops import BLOCK_ROWS
from adapter_cpu.lora.kernel import Plan
from adapter_cpu.native.panels import as_rows
from adapter_cpu.native.primitives import row_dtype, run_in_team
from adapter_cpu.native.records import CALL, STAGE, Op
from adapter_cpu.native.tiles import GROUP, PANEL, TILE_ROWS


@dataclass(frozen=True)
class Stage:
    """x and y are `[rows, columns]`. `Op` says what each op makes of the fields."""

    op: Op
    x: torch.Tensor
    y: torch.Tensor
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    parts: range = range(0)
    head: int = 0
    epsilon: float = 0

    def record(self) -> tuple[float, ...]:
        x, y, weight, bias = map(address, (self.x, self.y, self.weight, self.bias))
        columns, parts = (self.x.shape[1], self.y.shape[1]), (self.parts.start, len(self.parts))
        narrows = self.y.dtype != torch.float32
        return (self.op, x, y, *columns, weight, bias, *parts, self.head, narrows, self.epsilon)


class Program:
    def __init__(self, stages: Sequence[Stage], dtype: torch.dtype) -> None:
        # They keep alive what the records point to.
        self._stages, self._body = stages, thread_body(dtype).address
        self._rows = min(len(rows) for stage in stages for rows in (stage.x, stage.y))
        records = np.array([stage.record() for stage in stages], STAGE)
        self._sources, self._at = records["x"], records.ctypes.data
        self._counters = np.zeros(len(stages), np.int64)
        self._call = np.zeros(1, CALL)

    def run(
        self, x: torch.Tensor, positions: torch.Tensor | None = None, plan: Plan | None = None
    ) -> None:
        """`x` takes the place of the first stage's. `plan` has the rows that have a LoRA."""
        x, like, rows = x.contiguous(), self._stages[0].x, len(x)
        assert rows <= self._rows and (x.shape[1], x.dtype) == (like.shape[1], like.dtype)
        # Even without rows, known keys and values are stored.
        blocks, loras = max(-(-rows // BLOCK_ROWS), 1), (0,) * 5
        height = max(-(-rows // (blocks * TILE_ROWS)), 1) * TILE_ROWS
        if plan and len(plan.tokens):
            tokens = plan.tokens[np.argsort(plan.tokens[:, 0] // height, kind="stable")]
            bounds = np.searchsorted(tokens[:, 0] // height, np.arange(blocks + 1))
            rank = plan.rank + -plan.rank % PANEL
            lows = np.empty((len(tokens), MOST_PARTS, rank), np.float32)
            assert tokens[:, 0].max() < rows
            loras = (tokens.ctypes.data, len(tokens), bounds.ctypes.data, lows.ctypes.data, rank)
        self._sources[0] = x.data_ptr()
        self._counters.fill(0)
        stages = (self._at, len(self._stages), self._counters.ctypes.data)
        self._call[0] = (*stages, rows, height, address(positions), *loras)
        run_in_team(self._body, self._call.ctypes.data, torch.get_num_threads(), 0)


def product(
    op: Op,
    x: torch.Tensor,
    y: torch.Tensor,
    panels: torch.Tensor,
    bias: torch.Tensor | None,
    parts: range = range(0),
) -> list[Stage]:
    """`parts` are the layer's in the LoRAs' tables. Each must be made of whole panels."""
    of_rows, is_gated = row_dtype(panels.dtype), op == Op.GATED_PRODUCT
    outputs = y.shape[1] * (1 + is_gated)
    assert (x.shape[1], -(-outputs // GROUP), GROUP) == (_inputs(panels), *panels.shape[::2])
    assert (x.dtype, y.dtype) == (of_rows, of_rows if is_gated else torch.float32)
    assert y.shape[1] % PANEL == 0 and len(parts) <= MOST_PARTS
    if bias is not None:
        bias = torch.nn.functional.pad(bias.detach().float(), (0, outputs - len(bias)))
    elif op != Op.ADD_PRODUCT:
        bias = _zeros(outputs)
    return [
        *[Stage(Op.SHRINK, x, y, parts=parts)] * bool(parts),
        Stage(op, x, y, panels, bias, parts),
    ]


def attending(qkv: torch.Tensor, y: torch.Tensor, step: torch.Tensor, layer: int) -> list[Stage]:
    return [Stage(op, qkv, y, step, parts=range(layer, layer + 1)) for op in (Op.STORE, Op.ATTEND)]


def packed_linear(
    x: torch.Tensor, panels: torch.Tensor, bias: torch.Tensor | None, outputs: int
) -> torch.Tensor:
    """`x @ weight.T + bias`, summed in float32 and rounded once."""
    rows = as_rows(x.flatten(0, -2) if x.ndim > 1 else x[None], panels.dtype)
    y = torch.empty(len(rows), outputs + -outputs % PANEL, dtype=torch.float32)
    Program(product(Op.PRODUCT, rows, y, panels, bias), panels.dtype).run(rows)
    return y[:, :outputs].to(x.dtype).contiguous().view(*x.shape[:-1], outputs)


@cache
def _zeros(count: int) -> torch.Tensor:
    return torch.zeros(count, dtype=torch.float32)


def _inputs(panels: torch.Tensor) -> int:
    return panels.shape[1] * panels.shape[3]


def address(tensor: torch.Tensor | None) -> int:
    assert tensor is None or tensor.is_contiguous()
    return 0 if tensor is None else tensor.data_ptr()
