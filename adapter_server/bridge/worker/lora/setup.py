"""Readies the model for LoRAs as it loads."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from adapter_server.bridge.contract import worker as patches
from adapter_server.bridge.messages import engine_room
from adapter_server.bridge.worker.backend import Backend
from adapter_server.bridge.worker.lora.experts import experts_unwrapped
from adapter_server.bridge.worker.lora.layers import wrap_linear_layers
from adapter_server.bridge.worker.lora.loaded import LoadedLoras
from adapter_server.bridge.worker.lora.scales import Scales


@contextmanager
def loading_with_lora(runner: Any) -> Iterator[None]:
    """Load the model within it."""
    wrap_linear_layers(runner)
    with ExitStack() as stack:
        if runner.model_config.architecture == "Mamba2ForCausalLM":
            from vllm.model_executor.models.mamba2 import Mamba2Model

            stack.enter_context(patches.BUILD_MAMBA_2.during(Mamba2Model, _build_without_lora))
        if not engine_room(runner.vllm_config).adapts_experts:
            stack.enter_context(experts_unwrapped())
        yield


def attach_loras(runner: Any, backend: Backend) -> LoadedLoras:
    """Call it once the model has loaded."""
    manager, config = runner.lora_manager._adapter_manager, runner.vllm_config
    scales = Scales(manager, config, runner.device) if engine_room(config).takes_scales else None
    wrapper, experts = backend.lora_kernels(manager)
    return LoadedLoras(runner, wrapper, scales, experts)


def _build_without_lora(build: Any, model: Any, *, vllm_config: Any, **options: Any) -> None:
    with patch.object(vllm_config, "lora_config", None):
        build(model, vllm_config=vllm_config, **options)
