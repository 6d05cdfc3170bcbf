"""The routes that manage keys and tenants' quotas, and tell callers who they are."""

import logging
import time
from collections.abc import Callable

from fastapi import APIRouter, Request, Response

from adapter_commons.catalog.database import Catalog
from adapter_commons.errors import ForbiddenError, RefusalError, quote
from adapter_commons.identity.callers import ADMIN
from adapter_commons.identity.keys import Key, KeyUpdate, NewKey
from adapter_commons.identity.quotas import QuotaUpdate, TenantQuota
from adapter_server.http.access import AccessControl
from adapter_server.http.admin_bodies import Page, RotationBody
from adapter_server.http.context import current_caller
from adapter_server.http.routers import documented, own_router, parsed
from adapter_server.releases.changes import Changes
from adapter_server.replies import CallerInfo, CreatedKey, EngineState, KeyInfo, Rotation
from adapter_server.tenants.key_uses import KeyUses

logger = logging.getLogger(__name__)


def key_router(
    catalog: Catalog, changes: Changes, access: AccessControl, uses: KeyUses
) -> APIRouter:
    router, follower, keys = own_router("Keys"), access.follower, catalog.keys

    @router.post("/keys", openapi_extra=documented(NewKey))
    async def create_key(request: Request, response: Response) -> CreatedKey:
        """Create a scoped key."""
        if not access.admin_key:
            raise ForbiddenError(
                "with a scoped key every route needs a key, and you would be locked out; restart "
                "the server with --admin-key"
            )
        terms = await parsed(request, NewKey)
        secret, key = await changes.in_catalog(keys.create, terms, current_caller().name)
        logger.info("Key %s was created for %s", quote(key.name), quote(key.prefix))
        await follower.try_poll()
        response.headers["Cache-Control"] = "no-store"
        return CreatedKey(**key.model_dump(), key=secret)

    @router.get("/keys")
    async def list_keys() -> Page[KeyInfo]:
        """List the keys, revoked ones too, without their secrets."""
        await follower.try_poll()
        return Page(data=await uses.listed())

    @router.patch("/keys/{name}", openapi_extra=documented(KeyUpdate))
    async def update_key(name: str, request: Request) -> Key:
        """Change a key's quotas or its expiry. Its secret stays."""
        update = await parsed(request, KeyUpdate)
        key = await changes.in_catalog(keys.update, name, update, current_caller().name)
        logger.info("Key %s was updated", quote(name))
        await follower.try_poll()
        return key

    @router.post("/keys/{name}/rotate", openapi_extra=documented(RotationBody))
    async def rotate_key(name: str, request: Request, response: Response) -> Rotation:
        """Give a key a new secret. The name `admin` stands for the admin key."""
        overlap = (await parsed(request, RotationBody)).overlap_seconds
        if name != ADMIN.name:
            rotating = changes.in_catalog(keys.rotate, name, overlap, current_caller().name)
            secret, end = await rotating
        elif given := access.given_admin_key:
            secret, end = await changes.in_catalog(catalog.admin_keys.rotate, given, overlap)
        else:
            raise ForbiddenError("the server has no admin key; restart it with --admin-key")
        logger.info("Key %s was rotated", quote(name))
        await follower.try_poll()
        response.headers["Cache-Control"] = "no-store"
        return Rotation(name=name, key=secret, old_secret_expires_at=max(end, int(time.time())))

    @router.delete("/keys/{name}")
    async def revoke_key(name: str) -> Key:
        """Revoke all of a key's secrets. Its running requests end normally."""
        key = await changes.in_catalog(keys.revoke, name, current_caller().name)
        logger.info("Key %s was revoked", quote(name))
        await follower.try_poll()
        return key

    @router.get("/quotas")
    async def list_quotas() -> Page[TenantQuota]:
        """List the quotas that bind whole tenants."""
        await follower.try_poll()
        found = sorted(follower.keyring.quotas.items())
        return Page(data=[quota for _, quota in found if quota.bounds_anything])

    @router.patch("/quotas", openapi_extra=documented(QuotaUpdate))
    async def update_quota(request: Request) -> TenantQuota:
        """Change what all keys under a prefix may take together."""
        update, actor = await parsed(request, QuotaUpdate), current_caller().name
        quota = await changes.in_catalog(catalog.quotas.update, update.prefix, update, actor)
        logger.info("The quota of %s was updated", quote(quota.prefix))
        await follower.try_poll()
        return quota

    return router


def caller_router(
    access: AccessControl, base_name: str, engine: Callable[[], EngineState]
) -> APIRouter:
    router = own_router("Keys")

    @router.get("/caller")
    async def show_caller(request: Request) -> CallerInfo:
        """Say what the request's key may do."""
        caller = current_caller()
        info = CallerInfo(
            name=caller.name,
            role=caller.key.role if caller.key else "admin",
            prefix=caller.prefix,
            base_model=base_name,
            engine=engine(),
            needs_key=access.is_locked,
        )
        try:
            access.check_admin(caller, request.scope)
        except RefusalError as error:
            info.role, info.admin_refusal = "inference", str(error)
        return info

    return router
