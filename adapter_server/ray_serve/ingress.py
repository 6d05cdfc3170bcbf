"""Passes each request to a replica, and tells Ray's router which adapter it is for."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from adapter_commons.errors import BusyError, RefusalError, UnavailableError
from adapter_commons.identity.mixes import is_mix, without_weights
from adapter_commons.identity.names import MAX_NAME_LENGTH
from adapter_server.http.bodies import lenient_fields, model_in, strict_fields
from adapter_server.http.body_limit import BodyLimit, BodySizes
from adapter_server.http.errors import error_response
from adapter_server.ray_serve.metrics import merged_metrics

logger = logging.getLogger(__name__)

_SCOPE_KEYS = (
    *("type", "http_version", "method", "scheme", "server", "client"),
    *("root_path", "path", "raw_path", "query_string", "headers"),
)
_METRICS_SECONDS = 5


class Ingress:
    def __init__(self, replicas: Any, base_names: Collection[str], sizes: BodySizes) -> None:
        self._replicas, self._base_names, self._sizes = replicas, base_names, sizes
        self._streams = replicas.options(method_name="answer", stream=True)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        forward = BodyLimit(self._forward, self._sizes)
        return Router([Route("/metrics", self._metrics)], default=forward)

    async def _metrics(self, request: Request) -> Response:
        replies = []
        keys = [pair for pair in request.headers.raw if pair[0] in (b"authorization", b"x-api-key")]
        with suppress(RayServeException, TimeoutError):  # No replica runs yet.
            replies = await self._replicas.broadcast("metrics", keys).results_async(
                timeout_s=_METRICS_SECONDS, return_exceptions=True
            )
        answered = [reply for reply in replies if not isinstance(reply, BaseException)]
        for _, status, body in answered:
            if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                return Response(body, status, media_type="application/json")
        pages = {
            replica: body.decode() for replica, status, body in answered if status == HTTPStatus.OK
        }
        return await asyncio.to_thread(merged_metrics, pages)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return
        model = self._model_id(body) if scope["method"] == "POST" else ""
        sent_scope, started = {key: scope[key] for key in _SCOPE_KEYS if key in scope}, False
        try:
            # First where the adapter is warm. Without an id, Ray picks the less busy of two.
            for model_id in (model, "") if model else ("",):
                streams = self._streams.options(multiplexed_model_id=model_id)
                replies = streams.remote(sent_scope, body, model)
                try:
                    async for messages in replies:
                        started = True
                        for message in messages:
                            await send(message)
                finally:
                    replies.cancel()
                if started:
                    return
        except (RayError, RayServeException) as error:
            # A reply that has started must break off, so that the client sees that it is not whole.
            if started:
                raise
            logger.warning("A replica did not answer: %s", error)
            refusal: RefusalError = (
                BusyError("every replica is busy; try again shortly")
                if isinstance(error, BackPressureError)
                else UnavailableError("its replica stopped before it answered; send it again")
            )
            await error_response(refusal)(scope, receive, send)

    def _model_id(self, body: bytes) -> str:
        """Empty for what any replica serves, or refuses, equally well."""
        model = model_in(strict_fields(body) or lenient_fields(body))
        if model in self._base_names or not model.isascii() or len(model) > 3 * MAX_NAME_LENGTH:
            return ""
        # With its weights, a sweep would push other ids out of those that replicas are known for.
        return "*" * is_mix(model) + "+".join(sorted(without_weights(model).split("+")))
