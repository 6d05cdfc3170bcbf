"""Lets the engine's process import vLLM while the API process does, and not after it.

A fork server does the importing, and the engine is forked from it. Workers are still spawned,
because the variables that bind their threads count only at a program's start.
"""

import os
import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext, ForkServerProcess
from typing import Any
from unittest.mock import patch

from adapter_commons.templates.sandbox import import_path
from adapter_server.bridge.contract import frontend as patches
from adapter_server.bridge.importing import set_environment

# The fork server's, if there is one.
_environment: dict[str, str] = {}


@contextmanager
def engine_head_start() -> Iterator[None]:
    """For a process of our own, before it imports vLLM. A chosen start method is respected."""
    if "VLLM_WORKER_MULTIPROC_METHOD" in os.environ:
        yield
        return
    set_environment()
    _environment.update(os.environ)
    forkserver.set_forkserver_preload(["adapter_server.bridge.scheduler.preload"])
    # By default it would import from the working directory first.
    with patch.dict(os.environ, PYTHONSAFEPATH="1", PYTHONPATH=import_path()):
        forkserver.ensure_running()
    try:
        yield
    finally:
        # After an early refusal it is still importing, and would hold the terminal for seconds.
        with suppress(ProcessLookupError):
            os.kill(vars(forkserver)["_forkserver"]._forkserver_pid, signal.SIGKILL)


def use_head_start(config: Any) -> None:
    """`config` is the `VllmConfig`. An engine that needs a program start of its own gets one."""
    from vllm.platforms.interface import in_wsl
    from vllm.utils.platform_utils import cuda_is_initialized
    from vllm.v1.engine import utils

    parallel = config.parallel_config
    runs_model = parallel.distributed_executor_backend == "uni"
    needs_preload = runs_model and os.environ.get("LD_PRELOAD") != _environment.get("LD_PRELOAD")
    # vLLM does not fork in these cases either. What has touched CUDA here may have done so there.
    cannot_fork = parallel.numa_bind or in_wsl() or cuda_is_initialized()
    if _environment and not needs_preload and not cannot_fork:
        patches.ENGINE_PROCESS.set(utils, _Context)


class _Engine(ForkServerProcess):
    # What libraries in the engine then use for processes of their own.
    _start_method = "spawn"

    def start(self) -> None:
        self._environment = dict(os.environ)
        self._open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        super().start()

    def run(self) -> None:
        """Takes over what a spawned process would have inherited."""
        import torch

        if (threads := self._environment.get("OMP_NUM_THREADS")) != os.getenv("OMP_NUM_THREADS"):
            torch.set_num_threads(int(threads or 1))
        # Only the differences, or `ps` would no longer show the title that vLLM sets.
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update(self._environment.items() - os.environ.items())
        resource.setrlimit(resource.RLIMIT_NOFILE, self._open_files)
        super().run()


class _Context(ForkServerContext):
    Process = _Engine
