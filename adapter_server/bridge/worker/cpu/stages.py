"""Describes work for `stage_loops.py` in tensors, and runs it. Needs torch and Numba."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import pad

from adapter_commons.worker.native import run_in_team
from adapter_server.bridge.worker.cpu.product_loops import PANEL
from adapter_server.bridge.worker.cpu.stage_loops import CALL_FIELDS, STAGE, Op, thread_body
from lora_bridge.lora.cpu_kernel import Tokens


@dataclass(frozen=True)
class Stage:
    """x and y are `[rows, columns]`. `stage_loops.py` says what each op makes of the fields."""

    op: Op
    x: torch.Tensor
    y: torch.Tensor
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    parts: range = range(0)
    head: int = 0
    epsilon: float = 0

    def record(self) -> tuple[float, ...]:
        x, y, weight, bias = map(_address, (self.x, self.y, self.weight, self.bias))
        columns, parts = (self.x.shape[1], self.y.shape[1]), (self.parts.start, len(self.parts))
        return (self.op, x, y, *columns, weight, bias, *parts, self.head, self.epsilon)


class Program:
    def __init__(self, stages: Sequence[Stage], dtype: torch.dtype) -> None:
        # They keep alive what the records point to.
        self._stages, self._body = stages, thread_body(dtype).address
        self._rows = min(len(rows) for stage in stages for rows in (stage.x, stage.y))
        records = np.array([stage.record() for stage in stages], STAGE)
        self._sources, self._at = records["x"], records.ctypes.data
        self._counters = np.zeros(len(stages), np.int64)
        self._call = (ctypes.c_int64 * len(CALL_FIELDS))()
        self._call[-1] = self._counters.ctypes.data

    def run(
        self, x: torch.Tensor, positions: torch.Tensor | None = None, tokens: Tokens | None = None
    ) -> None:
        """`x` takes the place of the first stage's. `tokens` are the rows that have a LoRA."""
        adapted = (0, 0) if tokens is None else (tokens.ctypes.data, len(tokens))
        x, like = x.contiguous(), self._stages[0].x
        assert len(x) <= self._rows and (x.shape[1], x.dtype) == (like.shape[1], like.dtype)
        self._sources[0] = x.data_ptr()
        self._counters.fill(0)
        self._call[:-1] = [self._at, len(self._stages), len(x), _address(positions), *adapted]
        run_in_team(self._body, self._call, torch.get_num_threads(), 0)


def pack(weight: torch.Tensor) -> torch.Tensor:
    """`[outputs, inputs]` as the product reads it. The last panel is filled up with zeros."""
    inputs = weight.shape[1]
    if missing := -len(weight) % PANEL:
        weight = pad(weight, (0, 0, 0, missing))
    if weight.dtype == torch.bfloat16:
        return weight.reshape(-1, 2, PANEL // 2, inputs).permute(0, 3, 2, 1).contiguous().flatten(2)
    return weight.reshape(-1, PANEL, inputs).transpose(1, 2).contiguous()


def product(
    op: Op, x: torch.Tensor, y: torch.Tensor, panels: torch.Tensor, bias: torch.Tensor | None
) -> Stage:
    outputs = len(panels) * PANEL
    assert (x.shape[1], y.shape[1]) == (panels.shape[1], outputs)
    assert x.dtype == y.dtype == torch.float32
    shifts = torch.zeros(outputs, dtype=torch.float32)
    if bias is not None:
        shifts[: len(bias)] = bias.detach()
    return Stage(op, x, y, panels, shifts)


def packed_linear(
    x: torch.Tensor, panels: torch.Tensor, bias: torch.Tensor | None, outputs: int
) -> torch.Tensor:
    """`x @ weight.T + bias`, summed in float32 and rounded once."""
    wide = x.flatten(0, -2).float().contiguous() if x.ndim > 1 else x[None].float().contiguous()
    y = wide.new_empty(len(wide), len(panels) * PANEL)
    Program([product(Op.PRODUCT, wide, y, panels, bias)], panels.dtype).run(wide)
    return y[:, :outputs].to(x.dtype).contiguous().view(*x.shape[:-1], outputs)


def _address(tensor: torch.Tensor | None) -> int:
    assert tensor is None or tensor.is_contiguous()
    return 0 if tensor is None else tensor.data_ptr()
