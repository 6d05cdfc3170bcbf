"""Sends streamed completions at a fixed concurrency, and times them."""

import json
import math
import statistics
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import httpx

from adapter_server.client.api import Connection, Json


@dataclass(frozen=True)
class Spread:
    median: float
    p99: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread | None":
        if not values:
            return None
        return cls(statistics.median(values), sorted(values)[math.ceil(0.99 * len(values)) - 1])


@dataclass(frozen=True)
class Result:
    """Rates and times count only the requests that were answered in full."""

    answered: int
    seconds: float
    requests_per_second: float
    tokens_per_second: float
    first_token_ms: Spread | None
    # A request's mean from its first token to its last. None with one new token.
    per_token_ms: Spread | None
    # How many requests failed, by reason.
    failures: dict[str, int]


@dataclass(frozen=True)
class _Timing:
    first_ms: float
    last_ms: float
    tokens: int


def run_load(server: Connection, bodies: Sequence[Json], concurrency: int) -> Result:
    own = threading.local()
    with ExitStack() as stack:
        unused = [*map(stack.enter_context, server.sessions(min(concurrency, len(bodies))))]
        pool = stack.enter_context(
            ThreadPoolExecutor(concurrency, initializer=lambda: setattr(own, "http", unused.pop()))
        )
        started = time.perf_counter()
        outcomes = list(pool.map(lambda body: _send(own.http, body), bodies))
        seconds = time.perf_counter() - started
    timings = [outcome for outcome in outcomes if isinstance(outcome, _Timing)]
    per_token = [(t.last_ms - t.first_ms) / (t.tokens - 1) for t in timings if t.tokens > 1]
    return Result(
        answered=len(timings),
        seconds=seconds,
        requests_per_second=len(timings) / seconds,
        tokens_per_second=sum(timing.tokens for timing in timings) / seconds,
        first_token_ms=Spread.of([timing.first_ms for timing in timings]),
        per_token_ms=Spread.of(per_token),
        failures=dict(Counter(outcome for outcome in outcomes if isinstance(outcome, str))),
    )


def _send(http: httpx.Client, body: Json) -> _Timing | str:
    """The timing, or why the request failed."""
    started, arrivals, tokens = time.perf_counter(), [], 0
    try:
        with http.stream("POST", "/v1/completions", json=body) as reply:
            if not reply.is_success:
                return f"{reply.status_code}: {json.loads(reply.read())['error']['message']}"
            for event in _events(reply):
                if "error" in event:
                    return str(event["error"]["message"])
                if event.get("choices"):
                    arrivals.append((time.perf_counter() - started) * 1000)
                if event.get("usage"):
                    tokens = event["usage"]["completion_tokens"]
    except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
        return type(error).__name__
    if tokens != body["max_tokens"] or not arrivals:
        return f"{tokens} of {body['max_tokens']} tokens came; is the context too short?"
    return _Timing(arrivals[0], arrivals[-1], tokens)


def _events(reply: httpx.Response) -> Iterator[Json]:
    """`iter_lines` would also split at U+2028 and U+0085, which a model may write."""
    rest = b""
    for chunk in reply.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))
