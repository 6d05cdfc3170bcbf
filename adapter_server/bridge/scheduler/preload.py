"""What the fork server of `head_start.py` imports."""

import signal
from contextlib import suppress
from importlib import import_module

from adapter_server.bridge.importing import uncollected

signal.signal(signal.SIGINT, signal.SIG_IGN)
# The API process meets the same error, and explains it.
with suppress(Exception), uncollected():
    # vLLM's own `LLM` forks after these imports too, so they leave CUDA untouched.
    import_module("vllm.v1.engine.core")
    import_module("adapter_server.bridge.scheduler.containment")
