"""Runs last in its package, since it kills the server."""

import psutil

from tests.support.server import still_running, wait_until


def test_the_engine_ends_when_the_http_process_is_killed(server):
    """The last in this module."""
    children = psutil.Process(server.process.pid).children(recursive=True)
    assert len(children) >= 2
    server.process.kill()
    wait_until(lambda: not still_running(children), 30)
