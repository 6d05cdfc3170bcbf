"""`GET /v1/events` and `GET /v1/usage`."""

from datetime import UTC, date, datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request

from adapter_commons.catalog.reports import Event, UsageRow
from adapter_commons.errors import RequestError
from adapter_commons.identity.names import is_name
from adapter_server.http.admin_bodies import MAX_PAGE, Page
from adapter_server.http.context import current_caller
from adapter_server.http.routers import own_router
from adapter_server.tenants.reports import Reports

_Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
_MAX_ID = 2**62


def report_router(reports: Reports) -> APIRouter:
    router = own_router("Reports")

    @router.get("/events")
    async def list_events(
        request: Request,
        name: Annotated[str, Query(description="Of one adapter or key.")] = "",
        after: Annotated[
            int, Query(ge=0, le=_MAX_ID, description="The last id that you have.")
        ] = 0,
        limit: _Limit = 100,
        order: Literal["asc", "desc"] = "asc",
    ) -> Page[Event]:
        """List who changed what."""
        if "@" in name:
            raise RequestError("events belong to a whole name; leave out the @ part")
        if name and not is_name(name):
            return Page(data=[])
        query = (current_caller(), name, after, limit + 1)
        found = await reports.events(*query, newest_first=order == "desc")
        return Page(data=found[:limit], has_more=len(found) > limit)

    @router.get("/usage")
    async def list_usage(
        request: Request,
        since: Annotated[date, Query(description="The first day, in UTC.")] = date.min,
        until: Annotated[date | None, Query(description="The last day. Default: today.")] = None,
        offset: Annotated[int, Query(ge=0, le=_MAX_ID)] = 0,
        limit: _Limit = MAX_PAGE,
    ) -> Page[UsageRow]:
        """Count requests and tokens by day, key and model, for all replicas."""
        query = (current_caller(), since, until or datetime.now(UTC).date(), offset, limit + 1)
        found = await reports.usage(*query)
        return Page(data=found[:limit], has_more=len(found) > limit)

    return router
