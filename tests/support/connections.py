"""Connections for a client that several threads share."""

import threading
from weakref import finalize

import httpx


class PoolPerThread(httpx.BaseTransport):
    """In a shared pool, one thread may close as idle a connection that another has just taken.

    That request then fails with "Bad file descriptor". A pool is closed when its thread ends.
    """

    def __init__(self):
        self._local = threading.local()

    def handle_request(self, request):
        if not hasattr(self._local, "own"):
            self._local.own = _OwnPool()
        return self._local.own.pool.handle_request(request)

    def close(self):
        self._local = threading.local()


class _OwnPool:
    def __init__(self):
        # Test servers speak plain HTTP, and loading certificates would slow each thread's start.
        self.pool = httpx.HTTPTransport(verify=False, trust_env=False)
        finalize(self, self.pool.close)
