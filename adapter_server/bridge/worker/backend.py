"""What a device adds to a worker. The rest of the worker is the same on every device."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from vllm.platforms import current_platform

from adapter_commons.worker.step import Step
from adapter_server.bridge.worker.lora.experts import Experts

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlatformWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker

__all__ = ["Backend", "PlatformWorker", "backend_for"]


class Backend:
    """A GPU's, which adds nothing to vLLM's kernels. A worker calls its methods in this order."""

    def __init__(self, runner: Any) -> None:
        self.runner = runner
        # The quickest `x @ weight.T` on this device.
        self.linear: Callable[..., torch.Tensor] = torch.nn.functional.linear
        # What a product in plain torch should run in.
        self.quickest_dtype: torch.dtype = runner.model_config.dtype
        # A `PackedFiles`, if LoRAs get packed copies.
        self.packed_files: Any = None
        self.has_packed_weights = False

    def loading(self) -> AbstractContextManager[Any]:
        """The model loads within it."""
        return nullcontext()

    def loaded(self, model: Any) -> None:
        """Edits the base model's layers."""

    def lora_kernels(self, manager: Any) -> tuple[Any, Any]:
        """What applies LoRAs to linear layers, or None if vLLM does, and what does to experts."""
        return None, Experts(manager)

    def warmed_up(self, loras: Any) -> None:
        """The KV cache exists, and no step has run. `loras` are the `LoadedLoras`, or None."""

    def summary(self) -> str | None:
        """A line for the log, which says what runs and why the rest does not."""
        return None

    def track(self, output: Any) -> None:
        """Gets each `SchedulerOutput`, before its step."""

    def plan(self, step: Step, batch: Sequence[Any], pooled: Iterable[range]) -> None:
        """Gets each step just before the model does. `batch` has the arguments of an `Edit`.

        Embedders will read the hidden states of the rows in `pooled`.
        """

    def through_modules(self) -> AbstractContextManager[Any]:
        """Within it, steps run the model module by module."""
        return nullcontext()

    def forget(self, digest: str) -> None:
        """The adapter has been unloaded."""


def backend_for(runner: Any) -> Backend:
    if not current_platform.is_cpu():
        return Backend(runner)
    # A GPU's worker loads neither Numba nor vLLM's modules for a CPU.
    from adapter_server.bridge.worker.cpu.backend import CpuBackend

    return CpuBackend(runner)
