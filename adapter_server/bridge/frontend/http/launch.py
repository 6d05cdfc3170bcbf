"""The steps from flags to a server, in order: one that listens, or one behind Ray's proxy."""

import asyncio
import signal
import socket
from argparse import Namespace
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack

import uvloop
from fastapi import FastAPI
from prometheus_client import REGISTRY
from vllm.entrypoints.launchers.launcher import setup_server

from adapter_commons.errors import StartupError
from adapter_server.bridge.frontend.http.app import create_app
from adapter_server.bridge.frontend.http.serving import serve_app
from adapter_server.bridge.frontend.proving.prove import prove
from adapter_server.bridge.frontend.startup.engine import Running, start
from adapter_server.bridge.frontend.startup.flags import (
    inference_keys,
    parse_serve_flags,
    parse_settings,
)
from adapter_server.log import log_events
from adapter_server.startup.allocator import return_large_buffers
from adapter_server.startup.open_server import check_may_be_open
from adapter_server.startup.progress import show_ready, step
from adapter_server.startup.spawning import main_module_hidden

_DRAIN_SECONDS = 30
# For the notes under the table of adapters. The admin routes give any name's problem.
_NAMES_CHECKED = 2000
# Gets the server's URL once it listens, and says whether to keep serving.
OnReady = Callable[[str], Awaitable[bool]]


def serve(arguments: list[str], on_ready: OnReady | None = None) -> None:
    args = parse_serve_flags(arguments)
    _check_keys(args)
    log_events()
    # Until the HTTP server takes the signal over, unwind so that the workers stop too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    uvloop.run(_serve(args, on_ready))


async def _serve(args: Namespace, on_ready: OnReady | None) -> None:
    async with AsyncExitStack() as stack:
        url, sock = "", None

        def listen(flags: Namespace) -> None:
            nonlocal url, sock
            url, sock = _bind(flags)
            stack.enter_context(sock)

        running = await start(args, stack, REGISTRY, step, prove, before_engine=listen)
        await _start_serving_jobs(running, stack)
        manager, app = running.manager, await create_app(running, args.admin_key)

        async def announce() -> bool:
            entries = manager.registry.entries
            problems = {
                name: problem
                for name in manager.registry.names[:_NAMES_CHECKED]
                if (problem := manager.residency.verifier.problem(entries[name].shown.adapter))
            }
            notes = manager.descriptions.source_errors | problems
            show_ready(url, running.base.served_names[0], entries, notes)
            return on_ready is None or await on_ready(url)

        assert sock
        drain_seconds = _DRAIN_SECONDS if args.shutdown_timeout is None else args.shutdown_timeout
        await serve_app(app, sock, running.flags, announce, drain_seconds)


async def start_behind_proxy(
    model: str, settings: Mapping[str, object], stack: AsyncExitStack
) -> tuple[Running, FastAPI]:
    """For a process that is not ours, and that passes requests to the application itself."""
    args = parse_settings(model, {**settings, "port": 0})
    _check_keys(args)
    if args.transient_loads:
        raise StartupError(
            "behind Ray, each load would reach a random replica; leave transient-loads out"
        )
    log_events()
    with main_module_hidden():
        # Binding also loads vLLM's parser plugins, and checks their flags.
        running = await start(
            args, stack, REGISTRY, step, prove, lambda flags: _bind(flags)[1].close()
        )
    # Who can reach the proxy is unknown here, so the admin routes need their key.
    running.flags.host = ""
    await _start_serving_jobs(running, stack)
    app = await create_app(running, args.admin_key, has_own_address=False)
    # vLLM's handler for a dead engine asks its HTTP server to exit.
    app.state.server = Namespace(should_exit=False)
    await stack.enter_async_context(app.router.lifespan_context(app))
    return running, app


def _check_keys(args: Namespace) -> None:
    if not (args.store or args.admin_key or inference_keys(args)):
        check_may_be_open(args.model)


async def _start_serving_jobs(running: Running, stack: AsyncExitStack) -> None:
    return_large_buffers()
    stack.callback(asyncio.create_task(running.manager.preload()).cancel)
    # The default store is never shared.
    if running.flags.store:
        await stack.enter_async_context(running.replicas.reporting())


def _bind(flags: Namespace) -> tuple[str, socket.socket]:
    try:
        url, sock = setup_server(flags, reuse_port=False)
    except (OSError, OverflowError) as error:
        raise StartupError(
            f"cannot listen on {flags.uds or f'{flags.host}:{flags.port}'} ({error}); choose "
            "another --port or --host"
        ) from error
    if not flags.uds:
        flags.port = sock.getsockname()[1]
        url = f"{url.rpartition(':')[0]}:{flags.port}"
    return url, sock
