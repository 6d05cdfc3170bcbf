"""`GET /v1/replicas`."""

from typing import Annotated

from fastapi import APIRouter, Query, Request

from adapter_server.http.context import current_caller
from adapter_server.http.routers import own_router
from adapter_server.releases.replicas import Replicas
from adapter_server.replies import ReplicaList

MAX_WAIT_SECONDS = 120


def replica_router(replicas: Replicas) -> APIRouter:
    router = own_router("Replicas")

    @router.get("/replicas")
    async def list_replicas(
        request: Request,
        wait: Annotated[
            float, Query(ge=0, le=MAX_WAIT_SECONDS, description="For `in_sync`, in seconds.")
        ] = 0,
    ) -> ReplicaList:
        """List the live replicas, and wait until they have all changes made so far."""
        return await replicas.listed(wait, current_caller())

    return router
