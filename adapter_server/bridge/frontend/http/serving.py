"""Serves the application on a socket, until a signal comes or the engine dies."""

import asyncio
import signal
import socket
from argparse import Namespace
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI
from vllm import envs
from vllm.entrypoints.launchers.launcher import serve_http
from vllm.entrypoints.launchers.utils.server_utils import get_uvicorn_log_config

from adapter_commons.errors import UnavailableError

_UVICORN_FLAGS = (
    "host",
    "port",
    "enable_ssl_refresh",
    "ssl_keyfile",
    "ssl_certfile",
    "ssl_ca_certs",
    "ssl_cert_reqs",
    "ssl_ciphers",
    "h11_max_incomplete_event_size",
    "h11_max_header_count",
)


async def serve_app(
    app: FastAPI,
    sock: socket.socket,
    args: Namespace,
    on_ready: Callable[[], Awaitable[bool]],
    drain_seconds: int,
) -> None:
    """Serve until a signal comes or `on_ready` returns False. Raises if the engine dies."""
    options: dict[str, Any] = {name: getattr(args, name) for name in _UVICORN_FLAGS}
    if log_config := get_uvicorn_log_config(args):
        options["log_config"] = log_config
    serving = asyncio.create_task(
        serve_http(
            app,
            sock=sock,
            log_level=args.uvicorn_log_level,
            access_log=not args.disable_uvicorn_access_log,
            timeout_keep_alive=envs.VLLM_HTTP_TIMEOUT_KEEP_ALIVE,
            timeout_graceful_shutdown=drain_seconds,
            **options,
        )
    )
    state = app.state
    while not serving.done() and not (hasattr(state, "server") and state.server.started):
        await asyncio.sleep(0.01)
    keep_serving = signalled = False

    # vLLM's handler stops the engine first: requests that wait for their adapter would fail, and
    # new ones would still be taken.
    def drain() -> None:
        nonlocal signalled
        state.server.force_exit, state.server.should_exit = signalled, True
        signalled = True

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain)
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, drain)
    try:
        keep_serving = serving.done() or await on_ready()
    finally:
        if not keep_serving:
            state.server.should_exit = True
        finish_shutdown = await serving
        await finish_shutdown
    if state.engine_client.errored and not signalled:
        raise UnavailableError("the engine died; the log above has the cause. Start it again")
