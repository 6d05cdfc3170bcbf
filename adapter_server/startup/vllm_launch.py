"""`adapter-server serve`: the steps from flags to a listening server, in order."""

import signal
import socket
from argparse import Namespace
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import uvloop
from vllm.entrypoints.launchers.api_server.entry import build_async_engine_client
from vllm.entrypoints.launchers.launcher import setup_server
from vllm.logger import configure_logging_from_args

from adapter_commons.errors import StartupError
from adapter_commons.store import Store
from adapter_server.engine.vllm_client import AdapterEngineClient
from adapter_server.engine.vllm_rpc import Workers
from adapter_server.http.vllm_app import create_app, serve_app
from adapter_server.manager import AdapterManager
from adapter_server.startup import preflight, vllm_defaults
from adapter_server.startup.progress import show_ready, step
from adapter_server.startup.vllm_flags import parse_serve_flags
from prompt_adapter.vllm_self_check import self_check

# Gets the server's URL once it listens, and says whether to keep serving.
OnReady = Callable[[str], Awaitable[bool]]


def serve(arguments: list[str], on_ready: OnReady | None = None) -> None:
    args = parse_serve_flags(arguments)
    configure_logging_from_args(args)
    # Until the HTTP server takes the signal over, unwind so that the workers stop too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    uvloop.run(_serve(args, on_ready))


async def _serve(args: Namespace, on_ready: OnReady | None) -> None:
    sources = [*args.prompt_adapters, *args.lora_modules]
    with step(f"Reading {args.model} and {len(sources)} adapters"):
        config = vllm_defaults.load_model_config(args)
        measured = preflight.measure(sources, vllm_defaults.describe_base_model(args, config))
        tokens = [adapter.virtual_tokens for adapter in measured]
        ranks = [adapter.rank for adapter in measured if adapter.rank]
        limits = vllm_defaults.choose_limits(args, config, tokens, ranks)
        preflight.check_room(measured, limits)
        flags = vllm_defaults.engine_flags(args, config, limits)

    async with AsyncExitStack() as stack:
        url, sock = _bind(flags)
        stack.enter_context(sock)
        store = Store(Path(stack.enter_context(TemporaryDirectory(prefix="adapter-server-"))))
        with step("Starting the engine"):
            engine = await _start_engine(flags, stack)
        with step("Running the self-check"):
            await self_check(engine, limits.slot_tokens)

        workers = Workers(engine, store)
        # The engine may have shortened the context to fit its memory.
        base = vllm_defaults.describe_base_model(args, engine.model_config)
        manager = AdapterManager(base, limits, store, workers)
        with step("Loading adapters"):
            for given in sources:
                await manager.add(given.name, given.source)
            app = await create_app(flags, AdapterEngineClient(engine, workers), manager)

        async def announce() -> bool:
            show_ready(url, base.served_names[0], manager.adapters)
            return on_ready is None or await on_ready(url)

        await serve_app(app, sock, flags, announce)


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


async def _start_engine(flags: Namespace, stack: AsyncExitStack) -> Any:
    try:
        return await stack.enter_async_context(build_async_engine_client(flags))
    except (RuntimeError, ValueError) as error:
        raise StartupError(f"vLLM's engine did not start: {error}") from error
