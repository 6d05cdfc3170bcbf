"""The steps from flags to a checked engine with its adapters, for the server and for Python."""

from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.api_server.entry import build_async_engine_client_from_engine_args

from adapter_commons.catalog.records import Entry, Origin
from adapter_commons.errors import StartupError
from adapter_commons.shared.opening import open_shared_store
from adapter_commons.store_folder import StoreFolder, open_store
from adapter_server.activations.service import ActivationService
from adapter_server.generation.vllm_client import AdapterEngineClient
from adapter_server.lifecycle.checker import Checker
from adapter_server.lifecycle.manager import AdapterManager
from adapter_server.lifecycle.residency import Residency
from adapter_server.lifecycle.usage import Usage
from adapter_server.lifecycle.vllm_rpc import Workers
from adapter_server.limits import SCHEDULER_KEY, Limits
from adapter_server.startup import preflight, vllm_defaults
from adapter_server.startup.declared import abandoned, declared_adapters, declared_names, to_serve
from prompt_adapter.vllm_self_check import check_prefixes, check_soft_prompts

_EXIT_SECONDS = 30
_SCHEDULER = "adapter_server.engine.vllm_scheduler.make_scheduler"


@dataclass(frozen=True)
class Running:
    # As vLLM sees them.
    flags: Namespace
    client: AdapterEngineClient
    manager: AdapterManager
    activations: ActivationService
    # The stored names whose flag or watched subfolder is gone, and which of the two it was.
    abandoned: Mapping[str, Origin]

    async def hide_abandoned(self) -> None:
        """The last step of a start, so that one which fails hides nothing."""
        for name, owner in self.abandoned.items():
            await self.manager.hide(name, owner)


async def start(
    args: Namespace,
    stack: AsyncExitStack,
    metrics: CollectorRegistry,
    step: Callable[[str], AbstractContextManager[None]],
    before_engine: Callable[[Namespace], None] = lambda _: None,
    *,
    hides_abandoned: bool = True,
) -> Running:
    """It runs until `stack` closes. `before_engine` gets the final flags, and may fail early.

    With `hides_abandoned`, the engine has no room for the names that `hide_abandoned` will hide.
    """
    with step(f"Reading {args.model} and its adapters"):
        config = vllm_defaults.load_model_config(args)
        folder = stack.enter_context(_open(args))
        downloads = stack.enter_context(ExitStack())
        histories, declared = folder.catalog.histories(), declared_names(args)
        # Another server on this store may have other flags.
        gone = abandoned(histories, declared) if hides_abandoned and folder.alone else {}
        scratch = downloads.enter_context(folder.store.scratch())
        given, limits = _plan(args, config, to_serve(histories, declared, gone), scratch)
        flags = vllm_defaults.engine_flags(args, config, limits)
    before_engine(flags)
    with step("Starting the engine"):
        engine = await _start_engine(flags, stack)
    with step("Running the self-check"):
        await check_soft_prompts(engine, limits.slot_tokens)
        if limits.prefixes_off is None:
            await check_prefixes(engine)
    with step(f"Storing adapters in {args.store if args.catalog else folder.path}"):
        workers = Workers(engine, folder.store)
        # The engine may have shortened the context to fit its memory.
        base = vllm_defaults.describe_base_model(args, engine.model_config)
        checker = Checker(base, limits, workers)
        residency = Residency(checker, folder.store, workers)
        manager = AdapterManager(folder, checker, residency, Usage(metrics))
        await stack.enter_async_context(manager.running())
        await stack.enter_async_context(declared_adapters(manager, given, args))
        downloads.close()
    client = AdapterEngineClient(engine, workers, base, limits.max_request_sequences)
    return Running(flags, client, manager, ActivationService(engine, workers, limits), gone)


def _open(args: Namespace) -> AbstractContextManager[StoreFolder]:
    if not args.catalog:
        return open_store(args.store, args.model, args.keep_versions)
    cache = (args.cache_dir, args.max_cache_mib * 2**20)
    return open_shared_store(args.store, args.catalog, args.model, args.keep_versions, *cache)


def _plan(
    args: Namespace, config: Any, stored: list[Entry], scratch: Path
) -> tuple[list[preflight.Measured], Limits]:
    base = vllm_defaults.describe_base_model(args, config)
    sources = [*args.prompt_adapters, *args.lora_modules]
    served = {entry.current.name for entry in stored}
    given = preflight.measure(sources, base, scratch, args.max_adapter_mib * 2**20, served)
    kept = [part for entry in stored for v in entry.versions for part in v.adapter.stored]
    limits = vllm_defaults.choose_limits(args, config, [*given, *kept])
    preflight.check_room(given, limits)
    return given, limits


class _EngineArgs(AsyncEngineArgs):
    def create_engine_config(self, *args: Any, **kwargs: Any) -> Any:
        """Some models choose a scheduler in here, and refuse one that is given by flag."""
        config = super().create_engine_config(*args, **kwargs)
        config.additional_config[SCHEDULER_KEY] = config.scheduler_config.scheduler_cls
        config.scheduler_config.scheduler_cls = _SCHEDULER
        return config


async def _start_engine(flags: Namespace, stack: AsyncExitStack) -> Any:
    # vLLM kills its processes without waiting, so the next engine might find their memory taken.
    after_shutdown = stack.enter_context(ExitStack())
    try:
        starting = build_async_engine_client_from_engine_args(_EngineArgs.from_cli_args(flags))
        engine: Any = await stack.enter_async_context(starting)
    except (RuntimeError, ValueError) as error:
        raise StartupError(f"vLLM's engine did not start: {error}") from error
    # Engines that are Ray actors have no processes here.
    for process in getattr(engine.engine_core.resources.engine_manager, "processes", ()):
        after_shutdown.callback(process.join, _EXIT_SECONDS)
    return engine
