"""Chooses the kernels for LoRA, and readies the model for them as it loads."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from vllm.platforms import current_platform

from adapter_server.bridge.contract import worker as patches
from adapter_server.bridge.messages import engine_room
from adapter_server.bridge.worker.lora.experts import Experts, experts_unwrapped
from adapter_server.bridge.worker.lora.layers import wrap_linear_layers
from adapter_server.bridge.worker.lora.loaded import LoadedLoras
from adapter_server.bridge.worker.lora.scales import Scales

if current_platform.is_cpu():
    from adapter_server.bridge.worker.cpu.experts import CpuExperts
    from adapter_server.bridge.worker.cpu.punica import FusedPunicaWrapper, empty_slots


class LoraSetup:
    def __init__(self, runner: Any, device: torch.device) -> None:
        self._runner, self._device, self._room = runner, device, engine_room(runner.vllm_config)
        self._has_own_kernel = current_platform.get_punica_wrapper().endswith("CPU")
        self._experts: CpuExperts | None = None

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Load the model within it."""
        wrap_linear_layers(self._runner)
        with ExitStack() as stack:
            if self._runner.model_config.architecture == "Mamba2ForCausalLM":
                from vllm.model_executor.models.mamba2 import Mamba2Model

                stack.enter_context(patches.BUILD_MAMBA_2.during(Mamba2Model, _build_without_lora))
            if self._has_own_kernel or not self._room.adapts_experts:
                stack.enter_context(experts_unwrapped())
            if self._has_own_kernel:
                stack.enter_context(empty_slots())
            if self._has_own_kernel and self._room.adapts_experts:
                self._experts = CpuExperts(self._runner.model_config.dtype)
                stack.enter_context(self._experts.keeping_weights())
            yield

    def slots(self) -> LoadedLoras:
        """Once it has loaded."""
        manager, config = self._runner.lora_manager._adapter_manager, self._runner.vllm_config
        scales = Scales(manager, config, self._device) if self._room.takes_scales else None
        kernel = FusedPunicaWrapper(manager) if self._has_own_kernel else None
        if self._experts:
            self._experts.attach(manager)
        return LoadedLoras(self._runner, kernel, scales, self._experts or Experts(manager))


def _build_without_lora(build: Any, model: Any, *, vllm_config: Any, **options: Any) -> None:
    with patch.object(vllm_config, "lora_config", None):
        build(model, vllm_config=vllm_config, **options)
