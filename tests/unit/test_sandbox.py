"""Sandbox processes, and tenants' turns at them."""

import os
import threading

import psutil
import pytest

from adapter_commons.admission.threads import FairThreads
from adapter_commons.sandbox.pool import JobError, LimitError, Sandbox, TimeLimitError
from adapter_commons.sandbox.process import Prepared


@pytest.fixture
def sandbox():
    yield (sandbox := Sandbox(keep=1))
    sandbox.close()


@pytest.mark.parametrize(
    ("job", "error"),
    [
        (("builtins:pow", 9, 9**9), TimeLimitError),
        (("hashlib:pbkdf2_hmac", "sha256", b"", b"", 10**9), TimeLimitError),
        (("builtins:bytearray", 2**30), LimitError),
        (("os:abort",), LimitError),
        (("sys:exit",), JobError),
    ],
)
def test_a_process_that_a_job_has_ended_is_replaced_from_the_same_origin(sandbox, job, error):
    origin = sandbox.run("os:getppid")
    with pytest.raises(error):
        sandbox.run(*job, seconds=0.1)
    assert sandbox.run("os:getppid") == origin != os.getpid()


def test_a_killed_origin_is_replaced(sandbox):
    origin = psutil.Process(sandbox.run("os:getppid", low_priority=True))
    origin.kill()
    origin.wait()
    assert sandbox.run("os:getppid") != origin.pid


def test_a_shared_argument_is_made_in_the_origin_and_any_other_in_the_process(sandbox):
    shared, own = Prepared("os:getpid", (), "pid"), Prepared("os:getpid", ())
    assert sandbox.run("builtins:int", shared) == sandbox.run("os:getppid")
    assert sandbox.run("builtins:int", own) == sandbox.run("os:getpid")


def test_an_owner_has_one_job_at_a_time_and_owners_take_turns():
    threads, go, order = FairThreads(2, "test"), threading.Event(), []
    first = threads.submit("a", go.wait)
    later = [threads.submit("a", lambda at=at: order.append(at)) for at in range(3)]
    threads.submit("b", lambda: order.append("b")).result()
    assert later[1].cancel()
    go.set()
    assert (first.result(), later[2].result(), order) == (True, None, ["b", 0, 2])
