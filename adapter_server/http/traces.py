"""One line in the log and one OpenTelemetry span for each request with prompts.

Neither has any text of a prompt, an answer or an error, since an error may quote a prompt.
"""

import json
import logging
import re
import uuid
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.types import Scope

from adapter_server.http.headers import REQUEST_ID_HEADER
from adapter_server.serving.records import Fault, FinishedRequest, Run

logger = logging.getLogger(__name__)
_PLAIN = re.compile(r"[\w@+./:-]+", re.ASCII)
_LONGEST_VALUE = 1024
# nginx's status for a client that left before its reply began.
_CLIENT_LEFT = 499
_PROPAGATOR = TraceContextTextMapPropagator()
# OpenTelemetry's names for the fields that it has a name for.
_ATTRIBUTES = {
    "request_id": "gen_ai.request.id",
    "reply_id": "gen_ai.response.id",
    "route": "http.route",
    "status": "http.response.status_code",
    "model": "gen_ai.request.model",
    "served": "gen_ai.response.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}
_Fields = dict[str, str | int | float | bool]


class Trace:
    """Spans go nowhere unless vLLM has set up an exporter, for `--otlp-traces-endpoint`."""

    def __init__(self, scope: Scope, *, is_logged: bool) -> None:
        self.status = _CLIENT_LEFT
        self._route, self._is_logged = get_route_path(scope), is_logged
        headers = Headers(scope=scope)
        self.request_id = headers.get(REQUEST_ID_HEADER) or uuid.uuid4().hex
        parent = _PROPAGATOR.extract(headers)
        tracer = trace.get_tracer("adapter_server")
        self._span = tracer.start_span(f"POST {self._route}", parent, trace.SpanKind.SERVER)

    @property
    def headers(self) -> Mapping[str, str] | None:
        """They make the engine's spans children of this one."""
        if not self._span.is_recording():
            return None
        found: dict[str, str] = {}
        _PROPAGATOR.inject(found, trace.set_span_in_context(self._span))
        return found

    def end(self, request: FinishedRequest) -> None:
        if not (self._is_logged or self._span.is_recording()):
            return
        fields, context = self._fields(request), self._span.get_span_context()
        if self._span.is_recording():
            named = {_ATTRIBUTES.get(k, f"adapter_server.{k}"): v for k, v in fields.items()}
            self._span.set_attributes(named)
            if request.fault is Fault.FAILURE:
                self._span.set_status(trace.StatusCode.ERROR)
            self._span.end()
        if context.is_valid:
            fields["trace"] = trace.format_trace_id(context.trace_id)
        if self._is_logged:
            logger.info("Request %s", " ".join(f"{k}={_written(v)}" for k, v in fields.items()))

    def _fields(self, request: FinishedRequest) -> _Fields:
        caller, versions, waits = request.billed_to, request.versions, request.waits
        slowest = max(request.runs, key=lambda run: run.queue_s + run.generate_s, default=Run(0))
        fields: _Fields = {
            "request_id": self.request_id[:_LONGEST_VALUE],
            "reply_id": request.reply_id[-_LONGEST_VALUE:],
            "route": self._route,
            "status": self.status,
            "outcome": _outcome(request),
            "tenant": caller.prefix if caller else "",
            "key": caller.name if caller else "",
            "model": request.model[:_LONGEST_VALUE],
            "adapter": "+".join(version.name for version in versions),
            "version": "+".join(str(version.number) for version in versions),
            "served": "+".join(map(str, versions)) or (request.model if request.runs else ""),
            "prompt_tokens": request.prompt_tokens,
            "completion_tokens": request.completion_tokens,
        }
        seconds = {"slot": waits.slot_s, "load": waits.load_s + waits.tokenizer_s}
        seconds |= {"queue": slowest.queue_s, "generate": slowest.generate_s}
        seconds |= {"total": request.total_s}
        return fields | {f"{part}_ms": round(1000 * took, 1) for part, took in seconds.items()}


def _outcome(request: FinishedRequest) -> str:
    if request.fault:
        return request.fault.name.lower()
    return "unfinished" if request.is_unfinished else "cut_off" if request.is_cut_off else "ok"


def _written(value: object) -> str:
    """A caller's text cannot pose as another field."""
    return str(value) if _PLAIN.fullmatch(str(value)) else json.dumps(value)
