"""The routes that need no key, and those of each role. Any other is closed to scoped keys."""

import re

from adapter_commons.identity.callers import KeyRole

_PROBES = "(GET|HEAD) /(health|ping|ready|readyz)|POST /ping"
_CONSOLE = "GET /ui(/[^/]*)?"
_METRICS = "GET /metrics/?"
_ABOUT = r"GET /(v1/caller|version|openapi\.json|docs)"
# These count against `max_running`.
_RUNS = (
    "POST /v1/(completions|chat/completions(/batch)?|responses|messages(/count_tokens)?)"
    "|POST /(classify|tokenize|detokenize|invocations|generative_scoring|cohere/v2/chat)"
    "|POST /v1/(systemone|decisions)"
)
_READS = (
    "GET /v1/((models|adapters)(/.*)?|slots|events|usage|responses/[^/]+)"
    "|POST /v1/responses/[^/]+/cancel"
)
_CHANGES = (
    "(PUT|PATCH|DELETE) /v1/adapters/.*|POST /v1/adapters/.*/rollback|GET /v1/(exports/.*|replicas)"
)

# Each is matched against all of "METHOD /path".
PUBLIC, METRICS, RUNS = map(re.compile, (f"{_PROBES}|{_CONSOLE}", _METRICS, _RUNS))
BY_ROLE = {
    KeyRole.MONITOR: re.compile(f"{_ABOUT}|{_METRICS}"),
    KeyRole.USE: re.compile(f"{_ABOUT}|{_RUNS}|{_READS}"),
    KeyRole.MANAGE: re.compile(f"{_ABOUT}|{_RUNS}|{_READS}|{_CHANGES}"),
}
