"""Saves the import of vLLM that each architecture costs on a machine that has not met it yet."""

import sys


def inspect_models_in_process():
    """vLLM inspects a model's class in a new process to leave CUDA untouched, which a CPU lacks.

    It does nothing unless vLLM is imported. Cold servers keep vLLM's own way.
    """
    registry = sys.modules.get("vllm.model_executor.models.registry")
    if registry and sys.modules["vllm.platforms"].current_platform.is_cpu():
        registry._run_in_subprocess = lambda inspect: inspect()
