"""The routes that report events, usage and replicas."""

from datetime import date
from typing import Annotated, Literal

from fastapi import APIRouter, Query

from adapter_commons.catalog.reports import Event, Subject
from adapter_commons.catalog.totals import UsageQuery
from adapter_commons.errors import RequestError
from adapter_commons.identity.names import is_name
from adapter_server.http.admin_bodies import MAX_PAGE, Page, UsagePage
from adapter_server.http.context import current_caller
from adapter_server.http.routers import own_router
from adapter_server.releases.replicas import Replicas
from adapter_server.replies import ReplicaList
from adapter_server.tenants.reports import Reports

_Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
_MAX_ID = 2**62
_MAX_WAIT_SECONDS = 120


def report_router(reports: Reports) -> APIRouter:
    router = own_router("Reports")

    @router.get("/events")
    async def list_events(
        name: Annotated[str, Query(description="Of one adapter or key.")] = "",
        after: Annotated[
            int, Query(ge=0, le=_MAX_ID, description="The last id that you have.")
        ] = 0,
        limit: _Limit = 100,
        order: Literal["asc", "desc"] = "asc",
        of: Annotated[Subject | None, Query(description="Default: both.")] = None,
    ) -> Page[Event]:
        """List who changed what."""
        if "@" in name:
            raise RequestError("events belong to a whole name; leave out the @ part")
        if name and not is_name(name):
            return Page(data=[])
        query = (current_caller(), name, after, limit + 1)
        found = await reports.events(*query, newest_first=order == "desc", of=of)
        return Page(data=found[:limit], has_more=len(found) > limit)

    @router.get("/usage")
    async def list_usage(
        since: Annotated[date, Query(description="The first day, in UTC.")] = date.min,
        until: Annotated[date, Query(description="The last day.")] = date.max,
        offset: Annotated[int, Query(ge=0, le=_MAX_ID)] = 0,
        limit: _Limit = MAX_PAGE,
        tenant: Annotated[str | None, Query(description="Only this prefix, or none.")] = None,
        under: Annotated[str, Query(description="Only the keys and names under it.")] = "",
        totals: Annotated[bool, Query(description="Also each tenant's sums.")] = False,
    ) -> UsagePage:
        """Count requests and tokens by day, key and model, for all replicas."""
        if not all(is_name(f"{each}x") for each in (tenant or "", under)):
            return UsagePage(data=[], totals=[] if totals else None)
        asked = UsageQuery(current_caller(), since, until, tenant, under=under)
        found = await reports.usage(asked, offset, limit + 1)
        sums = await reports.usage_by_tenant(asked) if totals else None
        return UsagePage(data=found[:limit], has_more=len(found) > limit, totals=sums)

    return router


def replica_router(replicas: Replicas) -> APIRouter:
    router = own_router("Replicas")

    @router.get("/replicas")
    async def list_replicas(
        wait: Annotated[
            float, Query(ge=0, le=_MAX_WAIT_SECONDS, description="For `in_sync`, in seconds.")
        ] = 0,
    ) -> ReplicaList:
        """List the live replicas, and wait until they have all changes made so far."""
        return await replicas.listed(wait, current_caller())

    return router
