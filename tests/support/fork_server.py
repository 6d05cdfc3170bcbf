"""Imports vLLM once, and forks a process for each `python -m MODULE serve ...` that a test starts.

`warm_starts.py` starts this program, and sends its orders over the socket that is standard input.
"""

import gc
import json
import os
import runpy
import signal
import socket
import sys
import warnings
from importlib import import_module
from multiprocessing import forkserver, util
from unittest.mock import patch

from tests.support.inspection import inspect_models_in_process

# Servers that differ only in these variables share a fork server, so no import may read them.
READ_LATE = (
    "FAULT",
    "MAPPINGS",
    "PYTEST_CURRENT_TEST",
    "TESTS_ASSUME_PROOF",
    "TESTS_MODULE",
    "VLLM_ENABLE_RESPONSES_API_STORE",
    "VLLM_KEEP_ALIVE_ON_ENGINE_DEATH",
    "XDG_DATA_HOME",
)
# No module here patches vLLM for one kind of process, as ours and vLLM's CPU worker do.
_MODULES = (
    "alembic.command",
    "vllm.v1.engine.core",
    "vllm.entrypoints.launchers.app",
    "vllm.parser.parser_manager",
    "vllm.model_executor.layers.attention",
)


def import_libraries():
    from adapter_server.bridge.importing import import_vllm, uncollected

    read, look_up = set(), type(os.environ).__getitem__

    def noting(environment, name):
        read.add(name)
        return look_up(environment, name)

    with patch.object(type(os.environ), "__getitem__", noting), uncollected():
        import_vllm()
        for module in _MODULES:
            import_module(module)
    assert read.isdisjoint(READ_LATE), f"an import reads {read.intersection(READ_LATE)}"
    # The server would take this default of its own for the user's choice, and spawn its engine.
    del os.environ["VLLM_WORKER_MULTIPROC_METHOD"]
    inspect_models_in_process()
    gc.freeze()


def fork_for_orders():
    """Returns only in a forked process, with its order. The program ends when the tests do."""
    with socket.socket(fileno=os.dup(0)) as orders:
        with open(os.devnull) as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), 0)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            order, files, _, _ = socket.recv_fds(orders, 2**17, 3)
            if not order:
                os._exit(0)
            if is_forked := not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _fork_and_report(*files)
            for file in files:
                os.close(file)
            if is_forked:
                return json.loads(order)


def _fork_and_report(report, stdout, stderr):
    """Returns in the new process. Its parent writes down its id, and later its exit status."""
    if pid := os.fork():
        try:
            os.setpgid(pid, pid)
            os.write(report, b"%d\n" % pid)
            os.write(report, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    os.setpgid(0, 0)
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)


def _spawn(path, command, kept_files, spawn=util.spawnv_passfds):
    """The server's own fork server is forked too, since it would import the same libraries."""
    code = command[command.index("-c") + 1] if "-c" in command else ""
    if "multiprocessing.forkserver" not in code:
        return spawn(path, command, kept_files)
    before = {file for file in map(int, os.listdir("/proc/self/fd")) if file > 2}  # noqa: PTH208
    if pid := os.fork():
        return pid
    try:
        for file in before - {*kept_files}:
            os.closerange(file, file + 1)
        vars(forkserver)["_forkserver"].__init__()
        warnings._processoptions(os.environ["PYTHONWARNINGS"].split(","))
        exec(code, {})
    finally:
        os._exit(0)


if __name__ == "__main__":
    import_libraries()
    (module, *sys.argv[1:]), variables = fork_for_orders()
    os.environ.update(variables)
    util.spawnv_passfds = _spawn
    runpy.run_module(module, run_name="__main__", alter_sys=True)
