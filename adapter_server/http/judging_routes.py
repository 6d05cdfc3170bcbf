"""The routes by which versions are judged: comparisons, feedback, figures and rollouts."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from adapter_commons.catalog.comparisons import Comparison
from adapter_commons.catalog.plans import Plan
from adapter_commons.catalog.requests import Author
from adapter_commons.errors import RequestError
from adapter_server.http.admin_bodies import AdvanceBody, FeedbackBody
from adapter_server.http.context import current_caller, current_context
from adapter_server.http.routers import author_of, documented, own_router, parsed, tagged
from adapter_server.releases.changes import Changes
from adapter_server.releases.description import Descriptions
from adapter_server.releases.feedback import Ratings
from adapter_server.releases.rollouts import Rollouts
from adapter_server.replies import AdapterInfo, Feedback, Timeline


def evidence_router(changes: Changes, ratings: Ratings, descriptions: Descriptions) -> APIRouter:
    router = own_router("Evidence")

    @router.post("/feedback", openapi_extra=documented(FeedbackBody))
    async def give_feedback(request: Request) -> Feedback:
        """Count a score for the version that wrote a reply. A higher score is better."""
        body = await parsed(request, FeedbackBody)
        return await ratings.rate(body.id, body.score, current_caller())

    @router.put("/comparisons/{name:path}", openapi_extra=documented(Comparison))
    async def keep_comparison(name: str, request: Request, response: Response) -> AdapterInfo:
        """Keep what `adapter-server compare` has found with the version `name@N`."""
        author, found = author_of(request, name), await parsed(request, Comparison)
        entry = await changes.keep_comparison(name, found, author)
        return tagged(response, descriptions.of(entry, author.caller))

    @router.get("/figures/{name:path}")
    async def list_figures(name: str) -> Timeline:
        """List the figures of a name's versions over time, for its splits of the last week."""
        caller = current_context.get().caller_who_reads(name)
        entry = await changes.latest(_whole(name), Author(caller))
        return await descriptions.figures.over_time(entry.name, caller)

    return router


def rollout_router(rollouts: Rollouts, descriptions: Descriptions) -> APIRouter:
    router = own_router("Rollouts")

    @router.put("/rollouts/{name:path}", openapi_extra=documented(Plan))
    async def start_rollout(name: str, request: Request, response: Response) -> AdapterInfo:
        """Give a version its first share, or go on with its running rollout under this plan."""
        author, plan = author_of(request, name), await parsed(request, Plan)
        entry = await rollouts.start(_whole(name), plan, author)
        return tagged(response, await descriptions.with_figures(entry, author.caller))

    @router.post("/rollouts/{name:path}", openapi_extra=documented(AdvanceBody))
    async def advance_rollout(name: str, request: Request, response: Response) -> AdapterInfo:
        """Take the next step, if the hold is over and the evidence allows it."""
        author, body = author_of(request, name), await parsed(request, AdvanceBody)
        entry = await rollouts.advance(_whole(name), body.id, author)
        return tagged(response, await descriptions.with_figures(entry, author.caller))

    @router.delete("/rollouts/{name:path}")
    async def stop_rollout(
        name: str,
        request: Request,
        response: Response,
        id: Annotated[int | None, Query(description="Only the rollout with this id.")] = None,
    ) -> AdapterInfo:
        """Give all traffic back to the current version."""
        author = author_of(request, name)
        entry = await rollouts.stop(_whole(name), id, author)
        return tagged(response, await descriptions.with_figures(entry, author.caller))

    return router


def _whole(name: str) -> str:
    if "@" in name:
        raise RequestError("this route is for a whole name; leave out the @ part")
    return name
