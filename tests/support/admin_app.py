"""The admin routes over a manager with in-memory workers, called as the admin."""

import json
from contextlib import ExitStack

import httpx
from fastapi import FastAPI
from safetensors.torch import save

from adapter_commons.identity.callers import ADMIN
from adapter_server.http.add_routes import Uploads, add_router
from adapter_server.http.admin_routes import admin_router
from adapter_server.http.context import Context, current_context
from adapter_server.http.report_routes import report_router
from adapter_server.http.routes import rule_of
from adapter_server.http.sources import Sources


def admin_client(manager):
    app, sources = FastAPI(), Sources([], False)
    changes, descriptions = manager.changes, manager.descriptions
    most_bytes = manager.checker.limits.max_adapter_bytes
    uploads = Uploads(changes, manager.follower, manager.quotas, manager.store, most_bytes)
    for router in (
        admin_router(changes, manager.transients, descriptions, manager.reports),
        add_router(changes, manager.combiner, uploads, descriptions, sources),
        report_router(manager.reports),
    ):
        app.include_router(router)

    async def as_admin(scope, receive, send):
        with ExitStack() as stack:
            current_context.set(Context(manager.leasing, stack, ADMIN, rule_of(scope), None, None))
            await app(scope, receive, send)

    return httpx.AsyncClient(transport=httpx.ASGITransport(as_admin), base_url="http://127.0.0.1")


def files_of(canonical):
    return {
        "adapter_config.json": json.dumps(canonical.config).encode(),
        "adapter_model.safetensors": save(canonical.tensors),
    }
