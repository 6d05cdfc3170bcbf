"""The steps from flags to a checked engine with its adapters, for the server and for Python."""

import logging
from argparse import Namespace
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry
from vllm.entrypoints.launchers.api_server.entry import build_async_engine_client_from_engine_args
from vllm.multimodal.cache import factories as caches

from adapter_commons.admission.limits import Limits
from adapter_commons.catalog.records import Entry, Origin
from adapter_commons.catalog.verdicts import Verdicts
from adapter_commons.errors import RefusalError, StartupError, naming_adapter
from adapter_commons.identity.adapter import Adapter
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.shared.opening import open_shared_store
from adapter_commons.store.folder import StoreFolder, open_store
from adapter_commons.store.packed import PackedCopies
from adapter_server.bridge.connectors import keep_embedding_inputs_closed
from adapter_server.bridge.contract import frontend as patches
from adapter_server.bridge.engine_log import explaining_failures
from adapter_server.bridge.frontend.activations import ActivationService
from adapter_server.bridge.frontend.generation.chat_style import ChatStyle
from adapter_server.bridge.frontend.generation.client import AdapterEngineClient
from adapter_server.bridge.frontend.generation.outside_caches import OutsideCaches
from adapter_server.bridge.frontend.generation.parsers import thinking_tokens_optional
from adapter_server.bridge.frontend.generation.templates import SandboxedTemplates
from adapter_server.bridge.frontend.generation.vocabulary import Vocabularies
from adapter_server.bridge.frontend.pauses import Pauses
from adapter_server.bridge.frontend.rpc import EngineWorkers
from adapter_server.bridge.frontend.startup import defaults
from adapter_server.bridge.frontend.startup.config_edits import edit_config
from adapter_server.bridge.frontend.startup.embedder_base import WholeContextArgs
from adapter_server.bridge.frontend.startup.model import in_one_line, load_model_config
from adapter_server.bridge.frontend.startup.self_check import self_check
from adapter_server.bridge.frontend.startup.weights import check_weights_are_used
from adapter_server.bridge.head_start import use_head_start
from adapter_server.bridge.messages import NAME_PREFIX_KEY, SCHEDULER_KEY
from adapter_server.kinds import check_room
from adapter_server.manager import AdapterManager
from adapter_server.proof.verdict import Verdict
from adapter_server.releases.replicas import Replicas
from adapter_server.serving.checker import Checker
from adapter_server.serving.lease import Lease
from adapter_server.serving.stats import Stats
from adapter_server.startup import preflight
from adapter_server.startup.base_weights import WeightsAtStart
from adapter_server.startup.declared import (
    abandoned,
    declared_adapters,
    declared_names,
    to_serve,
    watched_names,
)

logger = logging.getLogger(__name__)
_EXIT_SECONDS = 30
_SCHEDULER = "adapter_server.bridge.scheduler.containment.make_scheduler"
Step = Callable[[str], AbstractContextManager[None]]
# Gets the flags, the `ModelConfig`, the limits and the store's verdicts. It may stop the start.
Prove = Callable[[Namespace, Any, Limits, Verdicts, Step], Awaitable[Verdict]]


@dataclass(frozen=True)
class Running:
    # The flags as vLLM sees them.
    flags: Namespace
    proof: Verdict
    workers: EngineWorkers
    client: AdapterEngineClient
    manager: AdapterManager
    activations: ActivationService
    templates: SandboxedTemplates
    chat_style: ChatStyle
    replicas: Replicas
    # The stored names whose flag or watched subfolder is gone, and which of the two it was.
    abandoned: Mapping[str, Origin]

    @property
    def base(self) -> BaseModel:
        return self.manager.checker.base

    @property
    def limits(self) -> Limits:
        return self.manager.checker.limits

    def name_of(self, lease: Lease) -> str:
        """The versions that answer, or else the base model's name."""
        return str(lease) or self.base.served_names[0]

    async def hide_abandoned(self) -> None:
        """The last step of a start, so that one which fails hides nothing."""
        for name, owner in self.abandoned.items():
            await self.manager.changes.hide(name, owner)


async def start(
    args: Namespace,
    stack: AsyncExitStack,
    metrics: CollectorRegistry,
    step: Step,
    prove: Prove,
    before_engine: Callable[[Namespace], None] = lambda _: None,
    *,
    is_server: bool = True,
) -> Running:
    """The engine runs until `stack` closes. `before_engine` gets the final flags, and may fail.

    A server's engine has no room for the names that `hide_abandoned` will hide.
    """
    with step(f"Reading {args.model} and its adapters"):
        config = load_model_config(args)
        folder = stack.enter_context(_open(args))
        downloads = stack.enter_context(ExitStack())
        watched = watched_names(args, folder.catalog)
        found, declared = folder.catalog.survey(), declared_names(args, watched)
        # Another server on this store may have other flags.
        gone = abandoned(found.declared, declared) if is_server and folder.alone else {}
        scratch = downloads.enter_context(folder.store.scratch())
        flagged = folder.catalog.histories([given.name for given in _sources(args)])
        stored = to_serve(found.declared | flagged, declared, gone)
        planned = defaults.describe_base_model(args, config)
        checkpoint = planned.checkpoint
        given, limits = _plan(args, config, stored, found.sizes, scratch)
        flags = defaults.engine_flags(args, config, limits)
        if checkpoint.has_bare_names:
            flags.additional_config[NAME_PREFIX_KEY] = f"{checkpoint.bare_prefix}."
    before_engine(flags)
    proof = await prove(args, config, limits, folder.catalog.verdicts, step)
    edit_config(flags, config, proof.remedy)
    with explaining_failures():
        with step("Starting the engine"):
            weights = WeightsAtStart(checkpoint, getattr(config.revision, "resolved", None))
            workers = EngineWorkers(await _start_engine(flags, stack), folder.store)
        with step("Running the self-check"):
            await check_weights_are_used(workers, checkpoint)
            vocabularies = Vocabularies(workers.engine, limits, checkpoint)
            await self_check(workers, planned, limits, vocabularies)
    with step(f"Storing adapters in {args.store if args.catalog else folder.path}"):
        # The engine may have shortened the context to fit its memory.
        base = defaults.describe_base_model(args, workers.engine.model_config)
        if base.checkpoint.lacks_head:
            logger.info("The base model has no output head, so it embeds and generates no text")
        checker = Checker(base, await weights.loaded(folder.catalog.starts), limits, workers)
        manager = AdapterManager(folder, checker, workers, Stats(metrics))
        if args.keep_packed_loras and (form := await workers.packed_form()):
            manager.residency.verifier.packed = PackedCopies(folder.store, form)
        await stack.enter_async_context(manager.running(may_defer=is_server))
        errors = manager.descriptions.source_errors
        declaring = declared_adapters(manager.changes, errors, given, args, watched)
        await stack.enter_async_context(declaring)
        downloads.close()
    outside = OutsideCaches(workers.engine.vllm_config, checker.weights.fingerprint)
    client = AdapterEngineClient(
        workers, manager.leasing, vocabularies, Pauses(workers, args.max_pause_seconds), outside
    )
    activations = ActivationService(workers, limits, vocabularies)
    templates = SandboxedTemplates(manager.residency.verifier.templates)
    parts = (manager.follower, manager.residency, manager.transients)
    replicas = Replicas(folder.catalog.roster, *parts, lambda: client.pauses.state, manager.leaving)
    style = ChatStyle.of(args)
    return Running(
        flags, proof, workers, client, manager, activations, templates, style, replicas, gone
    )


def _open(args: Namespace) -> AbstractContextManager[StoreFolder]:
    if not args.catalog:
        return open_store(args.store, args.model, args.keep_versions)
    cache = (args.cache_dir, args.max_cache_mib * 2**20)
    return open_shared_store(args.store, args.catalog, args.model, args.keep_versions, *cache)


def _sources(args: Namespace) -> list[Any]:
    return [*args.prompt_adapters, *args.lora_modules]


def _plan(
    args: Namespace, config: Any, stored: list[Entry], sizes: Iterable[Adapter], scratch: Path
) -> tuple[list[preflight.Measured], Limits]:
    base = defaults.describe_base_model(args, config)
    sources, served = _sources(args), {entry.name for entry in stored}
    given = preflight.measure(sources, base, scratch, args.max_adapter_mib * 2**20, served)
    kept = [*sizes, *(version.adapter for entry in stored for version in entry.versions)]
    limits = defaults.choose_limits(args, config, base, [*(g.adapter for g in given), *kept])
    for each in given:
        with naming_adapter(each.name):
            check_room(each.adapter, limits)
    return given, limits


class _EngineArgs(WholeContextArgs):
    def create_model_config(self) -> Any:
        config = super().create_model_config()
        if patches.TAKES_LORA.applies and self.enable_lora:
            patches.TAKES_LORA.set(config, replace(config._model_info, supports_lora=True))
        return config

    def create_engine_config(self, *args: Any, **kwargs: Any) -> Any:
        """Some models choose a scheduler in here, and refuse one that is given by flag."""
        with thinking_tokens_optional():
            config = super().create_engine_config(*args, **kwargs)
        config.additional_config[SCHEDULER_KEY] = config.scheduler_config.scheduler_cls
        config.scheduler_config.scheduler_cls = _SCHEDULER
        keep_embedding_inputs_closed(config, are_wanted=self.enable_mm_embeds)
        use_head_start(config)
        return config


def _sending_every_image(cache_type: Any, config: Any) -> Any:
    """Images are still processed only once."""
    return "processor_only" if (chosen := cache_type(config)) == "lru" else chosen


async def _start_engine(flags: Namespace, stack: AsyncExitStack) -> Any:
    # vLLM kills its processes without waiting, so the next engine might find their memory taken.
    after_shutdown = stack.enter_context(ExitStack())
    stack.enter_context(patches.IMAGE_CACHE.during(caches, _sending_every_image))
    try:
        starting = build_async_engine_client_from_engine_args(_EngineArgs.from_cli_args(flags))
        engine: Any = await stack.enter_async_context(starting)
    except RefusalError:
        raise
    except Exception as error:  # Each model fails in its own way.
        raise StartupError(f"vLLM's engine did not start: {in_one_line(error)}") from error
    # Engines that are Ray actors have no processes here.
    for process in getattr(engine.engine_core.resources.engine_manager, "processes", ()):
        after_shutdown.callback(process.join, _EXIT_SECONDS)
    return engine
