"""`adapter-server serve`: the steps from flags to a listening server, in order."""

import signal
import socket
from argparse import Namespace
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

import uvloop
from prometheus_client import REGISTRY
from vllm.entrypoints.launchers.launcher import setup_server
from vllm.logger import configure_logging_from_args

from adapter_commons.errors import StartupError
from adapter_server.http.vllm_app import create_app, serve_app
from adapter_server.startup.progress import show_ready, step
from adapter_server.startup.vllm_engine import start
from adapter_server.startup.vllm_flags import parse_serve_flags

# Gets the server's URL once it listens, and says whether to keep serving.
OnReady = Callable[[str], Awaitable[bool]]


def serve(arguments: list[str], on_ready: OnReady | None = None) -> None:
    args = parse_serve_flags(arguments)
    configure_logging_from_args(args)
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

        running = await start(args, stack, REGISTRY, step, before_engine=listen)
        manager, app = running.manager, await create_app(running, args.admin_key)

        async def announce() -> bool:
            entries = manager.registry.entries
            problems = {
                name: problem
                for name, entry in entries.items()
                if (problem := manager.problem(entry.current))
            }
            show_ready(url, manager.base.served_names[0], entries, manager.source_errors | problems)
            return on_ready is None or await on_ready(url)

        assert sock
        await serve_app(app, sock, running.flags, announce)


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
