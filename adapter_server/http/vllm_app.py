"""Builds vLLM's application around the manager, and serves it."""

import asyncio
import socket
from argparse import Namespace
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI
from prometheus_client import REGISTRY
from vllm import envs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.launchers.launcher import serve_http
from vllm.entrypoints.launchers.utils.server_utils import get_uvicorn_log_config

from adapter_server.engine.vllm_client import AdapterEngineClient
from adapter_server.http.activation_routes import activation_router
from adapter_server.http.admin_access import AdminAccess, AdminKey
from adapter_server.http.admin_routes import admin_router
from adapter_server.http.body_limit import BodyLimit
from adapter_server.http.invocations import InvocationsModel
from adapter_server.http.metrics import ResidencyMetrics
from adapter_server.http.request_scope import RequestScope
from adapter_server.http.soft_prompt_field import SoftPromptField
from adapter_server.http.vllm_models import resolve_models_with
from adapter_server.http.vllm_render import prepare_while_rendering
from adapter_server.startup.vllm_engine import Running
from adapter_server.startup.vllm_flags import inference_keys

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


async def create_app(running: Running, admin_key: str | None) -> FastAPI:
    args, client, manager = running.flags, running.client, running.manager
    tasks = await client.get_supported_tasks()
    # Speech routes feed the engine in ways that carry no adapter and no salt.
    tasks = tuple(task for task in tasks if task == "generate")
    app: FastAPI = build_app(args, tasks, client.model_config)
    await init_app_state(client, app.state, args, tasks)
    prepare_while_rendering(app.state, resolve_models_with(manager, app.state), manager)

    access = AdminAccess(admin_key, inference_keys(args), None if args.uds else args.host or "")
    app.include_router(admin_router(manager, access, args.adapter_roots))
    app.include_router(activation_router(running.activations, access))
    # `build_app` has built the stack already, so `add_middleware` would raise.
    stack = app.middleware_stack or app.build_middleware_stack()
    stack = metrics = ResidencyMetrics(stack, manager)
    stack = SoftPromptField(
        InvocationsModel(RequestScope(stack, manager), manager.base.served_names)
    )
    app.middleware_stack = BodyLimit(AdminKey(stack, access), manager.limits)
    REGISTRY.register(metrics)
    _drop_lora_info_metric(client)
    return app


def _drop_lora_info_metric(client: AdapterEngineClient) -> None:
    """`vllm:lora_requests_info` keeps a series for every set of LoRAs that ever ran together."""
    for stat_logger in client.logger_manager.stat_loggers if client.logger_manager else ():
        if getattr(stat_logger, "gauge_lora_info", None) is not None:
            stat_logger.gauge_lora_info.clear()
            stat_logger.gauge_lora_info = None


async def serve_app(
    app: FastAPI, sock: socket.socket, args: Namespace, on_ready: Callable[[], Awaitable[bool]]
) -> None:
    """Serve until a signal comes or the engine dies, or until `on_ready` returns False."""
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
            **options,
        )
    )
    state = app.state
    while not serving.done() and not (hasattr(state, "server") and state.server.started):
        await asyncio.sleep(0.01)
    keep_serving = False
    try:
        keep_serving = serving.done() or await on_ready()
    finally:
        if not keep_serving:
            state.server.should_exit = True
        finish_shutdown = await serving
        await finish_shutdown
