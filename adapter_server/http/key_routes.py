"""The routes that create, list and revoke scoped keys, and tell callers who they are."""

import logging
from collections.abc import Callable

from fastapi import APIRouter, Request, Response

from adapter_commons.catalog.keys import Keys
from adapter_commons.errors import ForbiddenError, RefusalError, quote
from adapter_commons.identity.callers import Key, NewKey
from adapter_server.http.access import AccessControl
from adapter_server.http.admin_bodies import Page
from adapter_server.http.context import current_caller
from adapter_server.http.routers import documented, own_router, parsed
from adapter_server.releases.changes import Changes
from adapter_server.replies import CallerInfo, CreatedKey, EngineState

logger = logging.getLogger(__name__)


def key_router(
    keys: Keys,
    changes: Changes,
    access: AccessControl,
    base_name: str,
    engine: Callable[[], EngineState],
) -> APIRouter:
    router, follower = own_router("Keys"), access.follower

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
    async def list_keys() -> Page[Key]:
        """List the keys, revoked ones too, without their secrets."""
        await follower.try_poll()
        return Page(data=follower.keyring.listed())

    @router.delete("/keys/{name}")
    async def revoke_key(name: str) -> Key:
        """Revoke a key. Its running requests end normally."""
        key = await changes.in_catalog(keys.revoke, name, current_caller().name)
        logger.info("Key %s was revoked", quote(name))
        await follower.try_poll()
        return key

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
