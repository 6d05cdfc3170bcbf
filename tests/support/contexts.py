"""Runs code as a tenant's HTTP request does, without a server."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

from adapter_server.http.context import Context, current_context


@contextmanager
def as_request(prefix="acme/"):
    caller = SimpleNamespace(prefix=prefix)
    context = Context(None, ExitStack(), caller, rule=None, budget=None, allowance=None)
    token = current_context.set(context)
    try:
        yield
    finally:
        current_context.reset(token)
