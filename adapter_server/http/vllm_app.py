"""Builds vLLM's application around the manager."""

from argparse import Namespace

from fastapi import FastAPI
from prometheus_client import REGISTRY
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app

from adapter_server.generation.vllm_client import AdapterEngineClient
from adapter_server.http.activation_routes import activation_router
from adapter_server.http.admin_access import AdminAccess, AdminKey
from adapter_server.http.admin_routes import admin_router
from adapter_server.http.body_limit import BodyLimit, BodySizes
from adapter_server.http.console_routes import console_router
from adapter_server.http.door import Door
from adapter_server.http.metrics import ResidencyMetrics
from adapter_server.http.request_scope import RequestScope
from adapter_server.http.vllm_cards import describe_models_with
from adapter_server.http.vllm_models import resolve_models_with
from adapter_server.http.vllm_render import prepare_while_rendering
from adapter_server.http.vllm_streams import explain_stream_errors
from adapter_server.startup.vllm_engine import Running
from adapter_server.startup.vllm_flags import inference_keys


async def create_app(running: Running, admin_key: str | None) -> FastAPI:
    args, client, manager = running.flags, running.client, running.manager
    tasks = await client.get_supported_tasks()
    # Speech routes feed the engine in ways that carry no adapter and no salt.
    tasks = tuple(task for task in tasks if task == "generate")
    app: FastAPI = build_app(_admitting(admin_key, args), tasks, client.model_config)
    await init_app_state(client, app.state, args, tasks)
    prepare_while_rendering(app.state, resolve_models_with(manager, app.state), manager)
    describe_models_with(manager, app)
    explain_stream_errors(app.state)

    access = AdminAccess(admin_key, inference_keys(args), None if args.uds else args.host or "")
    app.include_router(admin_router(manager, access, args.adapter_roots, args.hub_sources))
    app.include_router(activation_router(running.activations, access))
    app.include_router(console_router())
    app.router.middleware_stack = Door(app.router.middleware_stack, manager)
    # `build_app` has built the stack already, so `add_middleware` would raise.
    stack = app.middleware_stack or app.build_middleware_stack()
    stack = metrics = ResidencyMetrics(stack, manager)
    stack = RequestScope(stack, manager, client.new_window)
    sizes = BodySizes(manager.limits.max_request_bytes, manager.limits.max_adapter_bytes)
    app.middleware_stack = BodyLimit(AdminKey(stack, access), sizes)
    REGISTRY.register(metrics)
    _drop_lora_info_metric(client)
    await running.hide_abandoned()
    return app


def _admitting(admin_key: str | None, args: Namespace) -> Namespace:
    """Where inference needs a key, the admin key is one."""
    keys = inference_keys(args)
    return Namespace(**vars(args) | {"api_key": [*keys, admin_key]}) if keys and admin_key else args


def _drop_lora_info_metric(client: AdapterEngineClient) -> None:
    """`vllm:lora_requests_info` keeps a series for every set of LoRAs that ever ran together."""
    for stat_logger in client.logger_manager.stat_loggers if client.logger_manager else ():
        if getattr(stat_logger, "gauge_lora_info", None) is not None:
            stat_logger.gauge_lora_info.clear()
            stat_logger.gauge_lora_info = None
