"""Lets the engine and a CPU's worker import vLLM while the API process does, and not after it.

A fork server does the importing, and they are forked from it. The variables that bind a worker's
threads count only at a program's start, so a worker that needs others than it had is spawned.
"""

import os
import resource
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import forkserver
from multiprocessing.context import ForkServerProcess, SpawnContext, SpawnProcess
from typing import Any
from unittest.mock import patch

from adapter_commons.sandbox.pool import import_path
from adapter_server.bridge.contract import frontend as patches
from adapter_server.bridge.cpu_launch import foreseen, read_early
from adapter_server.bridge.engine_log import note_failure, watch_failures
from adapter_server.bridge.importing import set_environment

# The fork server's, if there is one.
_environment: dict[str, str] = {}


@contextmanager
def engine_head_start(more_modules: Sequence[str] = ()) -> Iterator[None]:
    """For a process of our own, before it imports vLLM. A chosen start method is respected."""
    if "VLLM_WORKER_MULTIPROC_METHOD" in os.environ:
        yield
        return
    set_environment()
    _environment.update({**os.environ, **foreseen()})
    forkserver.set_forkserver_preload(["adapter_server.bridge.scheduler.preload", *more_modules])
    # By default it would import from the working directory first.
    with patch.dict(os.environ, _environment, PYTHONSAFEPATH="1", PYTHONPATH=import_path()):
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
    is_bound = runs_model and "GOMP_CPU_AFFINITY" in _environment.keys() - os.environ.keys()
    if _environment and not (needs_preload or cannot_fork or is_bound):
        patches.ENGINE_PROCESS.set(utils, partial(_Context, _Engine))
    elif os.getenv("VLLM_WORKER_MULTIPROC_METHOD") == "spawn":
        patches.ENGINE_PROCESS.set(utils, partial(_Context, _Spawned))


@contextmanager
def _failing_in_one_line() -> Iterator[None]:
    watch_failures()
    try:
        yield
    except Exception as error:
        if not note_failure(error):
            raise
        sys.exit(1)


class _Spawned(SpawnProcess):
    def run(self) -> None:
        with _failing_in_one_line():
            super().run()


class _Forked(ForkServerProcess):
    # What libraries in it then use for processes of their own.
    _start_method = "spawn"

    def start(self) -> None:
        self._environment, self._cpus = dict(os.environ), os.sched_getaffinity(0)
        self._open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        super().start()

    def run(self) -> None:
        """Takes over what a spawned process would have inherited."""
        # Only the differences, or `ps` would no longer show the title that vLLM sets.
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update(self._environment.items() - os.environ.items())
        resource.setrlimit(resource.RLIMIT_NOFILE, self._open_files)
        super().run()


class _Engine(_Forked):
    def run(self) -> None:
        import torch
        from vllm.v1.executor import multiproc_executor

        if (threads := self._environment.get("OMP_NUM_THREADS")) != os.getenv("OMP_NUM_THREADS"):
            torch.set_num_threads(int(threads or 1))
        os.sched_setaffinity(0, self._cpus)
        if "GOMP_CPU_AFFINITY" in (had := read_early(os.environ)):
            # This process must use its parent's fork server, and not start one of its own.
            vars(forkserver)["_forkserver"].ensure_running = lambda: None
            patches.WORKER_PROCESS.set(
                multiproc_executor,
                lambda: _Context(_Forked if read_early(os.environ) == had else SpawnProcess),
            )
        with _failing_in_one_line():
            super().run()


class _Context(SpawnContext):
    def __init__(self, process: Any) -> None:
        vars(self)["Process"] = process
