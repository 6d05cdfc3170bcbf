"""The program that a sandbox's processes are forked from. It runs no job, and has no threads.

Its standard input is a socket. Over it come a job's name with the arguments to share, and then the
socket for the new process. When that process ends, its exit status is sent there in its stead.
"""

import gc
import os
import resource
import signal
import sys
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pkgutil import resolve_name

from adapter_commons.sandbox.process import order_comes, serve

_pipes: dict[int, Connection] = {}


def _serve(control: Connection, parent: int) -> None:
    while order_comes(control, parent):
        job, shared = control.recv()
        pipe = Connection(recv_handle(control))
        resolve_name(job)
        for argument in shared:
            argument.value()
        # A collection in the new process would write to every object, and so copy all their pages.
        gc.freeze()
        # The process must be in `_pipes` before its end is reported.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        if not (pid := os.fork()):
            _become_process(pipe, [control, *_pipes.values()])
        _pipes[pid] = pipe
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        control.send(pid)


def _become_process(pipe: Connection, others: list[Connection]) -> None:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        # What libraries write about a job's input stays out of the server's log.
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
        os.dup2(sys.stdout.fileno(), 2)
        for other in others:
            other.close()
        with suppress(EOFError, ConnectionError):
            serve(pipe, os.getppid())
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _report_ends(*_: object) -> None:
    for pid in list(_pipes):
        # This handler can interrupt itself.
        with suppress(OSError):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with _pipes.pop(pid) as pipe:
                    pipe.send_bytes(b"%d" % os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    # Ctrl-C reaches the whole process group, and the server may still be finishing requests.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, _report_ends)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    with suppress(EOFError, ConnectionError):
        _serve(Connection(os.dup(sys.stdin.fileno())), int(sys.argv[1]))
