"""Does once, in the fork server, what every case's engine would do anew."""

import gc
from contextlib import suppress
from importlib import import_module

from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform

from sweep.architectures import architectures

if current_platform.is_cpu():
    import_module("vllm.v1.worker.cpu_model_runner")
    # It looks into every global of every module, which is slow, and fails once Numba is imported.
    current_platform.register_triton_kernel_overrides()
    type(current_platform).register_triton_kernel_overrides = staticmethod(lambda: None)
    import_module("adapter_server.bridge.worker.worker")
    import_module("adapter_server.bridge.worker.cpu.backend")
    import_module("numba.core.registry").cpu_target.target_context.refresh()
for name in architectures().values():
    with suppress(Exception):
        ModelRegistry.models[name].load_model_cls()
# vLLM collects garbage several times in a start, and would go over all these objects each time.
gc.freeze()
