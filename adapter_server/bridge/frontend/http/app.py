"""Builds vLLM's application with our routes and middleware."""

import logging
from typing import Any

from fastapi import APIRouter, FastAPI
from prometheus_client import REGISTRY
from starlette.routing import Mount
from vllm import envs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

from adapter_commons.errors import NotFoundError
from adapter_server.bridge.contract import frontend as patches
from adapter_server.bridge.frontend.generation.parsers import handlers, parsers_by_tokenizer
from adapter_server.bridge.frontend.generation.ticket import Tickets
from adapter_server.bridge.frontend.generation.vocabulary import vary_with_request
from adapter_server.bridge.frontend.http.cards import describe_models_with
from adapter_server.bridge.frontend.http.classify_route import classify_router
from adapter_server.bridge.frontend.http.decisions import decide_with_own_templates
from adapter_server.bridge.frontend.http.engine_routes import engine_router
from adapter_server.bridge.frontend.http.other_apis import mend_other_apis
from adapter_server.bridge.frontend.http.render import prepare_while_rendering
from adapter_server.bridge.frontend.http.reply_ids import name_replies
from adapter_server.bridge.frontend.http.rerank_routes import rerank_router
from adapter_server.bridge.frontend.http.scoring import take_score_from
from adapter_server.bridge.frontend.http.stats import mend_stats
from adapter_server.bridge.frontend.http.tenants import separate_tenants
from adapter_server.bridge.frontend.http.vector_routes import vector_router
from adapter_server.bridge.frontend.startup.engine import Running
from adapter_server.bridge.frontend.startup.flags import inference_keys
from adapter_server.http.access import AccessControl
from adapter_server.http.activation_routes import activation_router
from adapter_server.http.add_routes import Uploads, add_router
from adapter_server.http.admin_routes import admin_router, export_router
from adapter_server.http.apply_routes import apply_router
from adapter_server.http.body_limit import BodyLimit, BodySizes
from adapter_server.http.console_routes import console_router
from adapter_server.http.context_middleware import ContextMiddleware
from adapter_server.http.errors import error_response
from adapter_server.http.judging_routes import evidence_router, rollout_router
from adapter_server.http.key_routes import caller_router, key_router
from adapter_server.http.lease_middleware import LeaseMiddleware
from adapter_server.http.load_routes import load_router
from adapter_server.http.metrics import ResidencyMetrics, StoreMetrics
from adapter_server.http.picker import PickerMetrics, Scrapes
from adapter_server.http.private_errors import keep_prompts_out_of
from adapter_server.http.report_routes import replica_router, report_router
from adapter_server.http.routes import PATHS
from adapter_server.http.sources import Sources
from adapter_server.http.upkeep_routes import purge_router, store_router
from adapter_server.releases.archives import Archives
from adapter_server.releases.purging import Purging
from adapter_server.tenants.allowances import Allowances

logger = logging.getLogger(__name__)


async def create_app(
    running: Running, admin_key: str | None, *, has_own_address: bool = True
) -> FastAPI:
    """Without its own address, a pause and its end would reach different replicas."""
    args, client, manager = running.flags, running.client, running.manager
    tasks = await client.get_supported_tasks()
    # Speech routes feed the engine in ways that carry no adapter and no salt.
    tasks = tuple(task for task in tasks if task == "generate")
    app: FastAPI = build_app(args, tasks, client.model_config)
    # vLLM's own check of keys knows only `--api-key`, and covers only some routes.
    app.user_middleware = [m for m in app.user_middleware if m.cls is not AuthenticationMiddleware]
    client.serves_http = True
    with parsers_by_tokenizer(app.state):
        await init_app_state(client, app.state, args, tasks)
    for handler in handlers(app.state):
        vary_with_request(handler)
    patches.LORA_TABLE.set(app.state.openai_serving_models, Tickets(running.base.served_names[0]))
    prepare_while_rendering(app.state, running.base, running.templates)
    decide_with_own_templates(app.state)
    describe_models_with(manager.leasing, manager.follower, client.vocabularies, running.proof, app)
    mend_other_apis(app.state)
    name_replies(app.state, manager.ratings)
    take_score_from(app)
    keys, host = inference_keys(args), None if args.uds else args.host or ""
    access = AccessControl(admin_key, keys, host, manager.follower, args.public_metrics)
    separate_tenants(app.state, manager.follower)
    for router in _own_routers(running, access):
        app.include_router(router)
    # Dev mode has these routes already, and its users rely on them as they are.
    if has_own_address and not envs.VLLM_SERVER_DEV_MODE:
        app.include_router(engine_router(client))
    close_unlisted_routes(app)
    if not args.enable_log_requests:
        keep_prompts_out_of(logging.getLogger("vllm"))
    mend_stats(client, lambda: manager.residency.demand.waiting_requests)
    _add_middleware(app, running, access)
    await running.hide_abandoned()
    return app


def _own_routers(running: Running, access: AccessControl) -> list[APIRouter]:
    args, manager, changes = running.flags, running.manager, running.manager.changes
    REGISTRY.register(health := StoreMetrics(manager.folder.path, manager.follower))
    sources = Sources(args.adapter_roots, args.hub_sources)
    base_name, pauses = running.base.served_names[0], running.client.pauses
    most_bytes = running.limits.max_adapter_bytes
    uploads = Uploads(manager.changes, manager.follower, manager.quotas, manager.store, most_bytes)
    return [
        admin_router(manager.changes, manager.transients, manager.descriptions, manager.reports),
        export_router(Archives(manager.exporter)),
        report_router(manager.reports),
        evidence_router(manager.changes, manager.ratings, manager.descriptions),
        rollout_router(manager.rollouts, manager.descriptions),
        add_router(manager.changes, manager.combiner, uploads, manager.descriptions, sources),
        load_router(
            manager.changes, manager.transients, sources, is_transient=args.transient_loads
        ),
        replica_router(running.replicas),
        key_router(manager.catalog, manager.changes, access, manager.key_uses),
        caller_router(access, base_name, lambda: pauses.state),
        apply_router(manager.applying, manager.drafting, uploads, sources, changes.check_name),
        store_router(manager.folder, manager.ledger, health.note_backup),
        purge_router(
            Purging(manager.folder, changes, running.replicas, manager.collector, manager.ledger)
        ),
        activation_router(running.activations.compute),
        classify_router(running),
        vector_router(running),
        rerank_router(running),
        console_router(),
    ]


def _add_middleware(app: FastAPI, running: Running, access: AccessControl) -> None:
    """A request passes the limit on its body, the context, vLLM's middleware and the lease."""
    client, manager, limits = running.client, running.manager, running.limits
    metrics = ResidencyMetrics(manager.residency, manager.registry, manager.stats)
    picker = PickerMetrics(manager.residency, lambda: client.pauses.state)
    REGISTRY.register(metrics)
    REGISTRY.register(picker)
    scrapes = Scrapes(picker, metrics.refresh)
    allowances = Allowances(limits, client.batch_size, manager.residency.active_tenants)
    routes = app.router.middleware_stack
    app.router.middleware_stack = LeaseMiddleware(
        routes, manager.leasing, access, client.vocabularies.attach
    )
    stack = app.build_middleware_stack()
    is_logged = running.flags.request_log
    if is_logged is None:
        is_logged = not running.flags.disable_uvicorn_access_log
    stack = ContextMiddleware(
        stack, manager.leasing, access, allowances, client.new_budget, scrapes, is_logged
    )
    sizes = BodySizes(limits.max_request_bytes, limits.max_adapter_bytes)
    app.middleware_stack = BodyLimit(stack, sizes)


def close_unlisted_routes(app: Any) -> None:
    """Access control goes by a request's path, which may fit both a listed route and a new one."""
    for route in app.router.routes:
        if route.path not in PATHS and not isinstance(route, Mount):
            reason = f"{route.path} is unknown to this release, and closed: it may ignore adapters"
            logger.warning("The route %s", reason)
            route.app = error_response(NotFoundError(f"{reason}; upgrade Adapter Server"))
            route.include_in_schema = False
