"""Puts as many of our kernels into a CPU's worker as `--cpu-kernels` and the model allow."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from vllm.platforms import current_platform

from adapter_commons.worker.step import Step
from adapter_cpu.linear.widened import needs_widening, widened_linear
from adapter_cpu.lora.kernel import Kernel
from adapter_cpu.lora.plain import PlainKernel
from adapter_server.bridge.messages import CPU_KERNELS_KEY, engine_room
from adapter_server.bridge.worker.backend import Backend
from adapter_server.bridge.worker.cpu import mends
from adapter_server.bridge.worker.cpu.direct_check import difference
from adapter_server.bridge.worker.cpu.direct_pass import DirectPass, why_no_direct_pass
from adapter_server.bridge.worker.cpu.experts import CpuExperts
from adapter_server.bridge.worker.cpu.image_attention import ImageAttention
from adapter_server.bridge.worker.cpu.norm import fuse_norms
from adapter_server.bridge.worker.cpu.packed_files import PackedFiles
from adapter_server.bridge.worker.cpu.packing import packing_weights, why_no_packing, widen_products
from adapter_server.bridge.worker.cpu.punica import OwnPunicaWrapper, empty_slots
from adapter_server.bridge.worker.lora.experts import Experts, experts_unwrapped
from adapter_server.bridge.worker.v1 import runner as v1


class CpuBackend(Backend):
    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self._config = config = runner.vllm_config
        self._choice = config.additional_config[CPU_KERNELS_KEY]
        self._is_v1 = not hasattr(runner, "req_states")
        self._applies_loras = bool(
            config.lora_config and current_platform.get_punica_wrapper().endswith("CPU")
        )
        self._images: ImageAttention | None = None
        self._experts: CpuExperts | None = None
        self._direct: DirectPass | None = None
        # Why each of the three kernels is off, or None if it is on.
        flag = f"--cpu-kernels {self._choice}"
        self._no_lora_kernel = flag if self._choice == "off" else None
        if not self._applies_loras:
            self._no_lora_kernel = "vLLM applies LoRAs" if config.lora_config else "LoRA is off"
        self._no_packing = self._no_direct = why_no_packing() if self._choice == "all" else flag
        self.has_packed_weights = not self._no_packing
        if self._choice == "all" and needs_widening(config.model_config.dtype):
            self.linear, self.quickest_dtype = widened_linear, torch.float32

    @contextmanager
    def loading(self) -> Iterator[None]:
        config = self._config
        mends.flatten_rotary_inputs()
        if self._choice == "all" and not config.compilation_config.mode:
            fuse_norms()
        with ExitStack() as stack:
            if self.has_packed_weights:
                stack.enter_context(packing_weights(config))
            if self._applies_loras:
                stack.enter_context(empty_slots())
            if self._applies_loras and engine_room(config).adapts_experts:
                self._experts = CpuExperts(config.model_config.dtype, self.linear)
                stack.enter_context(experts_unwrapped())
                stack.enter_context(self._experts.keeping_weights())
            yield

    def loaded(self, model: Any) -> None:
        self._model = model
        mends.mend_layers(model)
        if self._is_v1:
            v1.mend_for_cpu(self.runner)
        if self.linear is widened_linear:
            widen_products(model, self._config)
        if self._config.model_config.is_mm_prefix_lm:
            self._images = ImageAttention(model)

    def lora_kernels(self, manager: Any) -> tuple[Any, Any]:
        if not self._applies_loras:
            return super().lora_kernels(manager)
        kernel = (PlainKernel if self._no_lora_kernel else Kernel)(manager.lora_config.lora_dtype)
        wrapper = OwnPunicaWrapper(manager, kernel)
        if self._experts:
            self._experts.attach(manager)
        return wrapper, self._experts or Experts(manager)

    def warmed_up(self, loras: Any) -> None:
        model, config = self._model, self._config
        if not self._no_lora_kernel:
            self.packed_files = PackedFiles(loras, config)
        self._no_direct = (
            self._no_direct
            or why_no_direct_pass(model, config, loras)
            or difference(model.model, config, loras)
        )
        if not self._no_direct:
            self._direct = DirectPass(model.model, config, loras)

    def summary(self) -> str:
        reasons = {
            "LoRA kernel": self._no_lora_kernel,
            "packed weights": self._no_packing,
            "direct pass": self._no_direct,
        }
        states = (f"{name} off ({why})" if why else f"{name} on" for name, why in reasons.items())
        return f"CPU kernels: {'; '.join(states)}"

    def track(self, output: Any) -> None:
        if self._images:
            self._images.track(output)

    def plan(self, step: Step, batch: Sequence[Any], pooled: Iterable[range]) -> None:
        if self._images:
            self._images.plan(*batch[:3])
        if self._direct:
            self._direct.step = step
            self._direct.read = v1.read_rows(self.runner, pooled) if self._is_v1 else None

    def through_modules(self) -> AbstractContextManager[Any]:
        return patch.object(self, "_direct", None)

    def forget(self, digest: str) -> None:
        if self._direct:
            self._direct.soft_rows.drop(digest)
