"""`adapter-server serve`: the steps from flags to a listening server, in order."""

import signal
import socket
from argparse import Namespace
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from typing import Any

import uvloop
from prometheus_client import REGISTRY
from vllm.entrypoints.launchers.api_server.entry import build_async_engine_client
from vllm.entrypoints.launchers.launcher import setup_server
from vllm.logger import configure_logging_from_args

from adapter_commons.errors import StartupError
from adapter_commons.store_folder import StoreFolder, open_store
from adapter_server.engine.vllm_client import AdapterEngineClient
from adapter_server.engine.vllm_rpc import Workers
from adapter_server.http.vllm_app import create_app, serve_app
from adapter_server.lifecycle.checker import Checker
from adapter_server.lifecycle.manager import AdapterManager
from adapter_server.lifecycle.residency import Residency
from adapter_server.lifecycle.usage import Usage
from adapter_server.limits import Limits
from adapter_server.startup import preflight, vllm_defaults
from adapter_server.startup.declared import declared_adapters, forget_abandoned
from adapter_server.startup.progress import show_ready, step
from adapter_server.startup.vllm_flags import parse_serve_flags
from prompt_adapter.vllm_self_check import check_prefixes, check_soft_prompts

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
        with step(f"Reading {args.model} and its adapters"):
            config = vllm_defaults.load_model_config(args)
            folder = stack.enter_context(open_store(args.store, args.model, args.keep_versions))
            downloads = stack.enter_context(ExitStack())
            given, limits = _plan(
                args, config, folder, downloads.enter_context(folder.store.scratch())
            )
            flags = vllm_defaults.engine_flags(args, config, limits)
        url, sock = _bind(flags)
        stack.enter_context(sock)
        with step("Starting the engine"):
            engine = await _start_engine(flags, stack)
        with step("Running the self-check"):
            await check_soft_prompts(engine, limits.slot_tokens)
            if limits.prefixes_off is None:
                await check_prefixes(engine)

        with step(f"Storing adapters in {folder.path}"):
            workers = Workers(engine, folder.store)
            # The engine may have shortened the context to fit its memory.
            base = vllm_defaults.describe_base_model(args, engine.model_config)
            checker = Checker(base, limits, workers)
            residency = Residency(checker, folder.store, workers)
            manager = AdapterManager(folder, checker, residency, Usage(REGISTRY))
            await stack.enter_async_context(manager.running())
            await stack.enter_async_context(declared_adapters(manager, given, args))
            downloads.close()
        client = AdapterEngineClient(engine, workers)
        app = await create_app(flags, client, manager, args.admin_key)

        async def announce() -> bool:
            entries = manager.registry.entries
            problems = {
                name: problem
                for name, entry in entries.items()
                if (problem := manager.problem(entry.current))
            }
            show_ready(url, base.served_names[0], entries, manager.source_errors | problems)
            return on_ready is None or await on_ready(url)

        await serve_app(app, sock, flags, announce)


def _plan(
    args: Namespace, config: Any, folder: StoreFolder, scratch: Path
) -> tuple[list[preflight.Measured], Limits]:
    base = vllm_defaults.describe_base_model(args, config)
    sources = [*args.prompt_adapters, *args.lora_modules]
    given = preflight.measure(sources, base, scratch, args.max_adapter_mib * 2**20)
    stored = forget_abandoned(folder, given, args)
    kept = [part for entry in stored for v in entry.versions for part in v.adapter.stored]
    limits = vllm_defaults.choose_limits(args, config, [*given, *kept])
    preflight.check_room(given, limits)
    return given, limits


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
