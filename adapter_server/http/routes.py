"""The table of routes: who may call each, what its body may be, and whether it applies adapters.

A route that is not here is closed. vLLM's are listed once we have read them, since any other may
ignore adapters or tenants. Ray's ingress imports this module, so it needs no torch.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto

from starlette._utils import get_route_path
from starlette.routing import compile_path
from starlette.types import Scope

from adapter_commons.identity.keys import KeyRole


class Unscoped(Enum):
    """What a caller without a scoped key needs."""

    NOTHING = auto()
    # An `--api-key` or the admin key, if the server has any key.
    ANY_KEY = auto()
    # What `AccessControl.check_admin` asks for.
    ADMIN = auto()


class Body(Enum):
    # A small JSON object, or nothing.
    SETTINGS = auto()
    # JSON of up to `--max-request-mib`.
    PROMPTS = auto()
    # JSON of that size which declares adapters.
    STATE = auto()
    # An adapter's files as a form, or else settings.
    UPLOAD = auto()


class Adapters(Enum):
    """What a route does with a request's `model` and `soft_prompt`."""

    # It applies both.
    APPLIED = auto()
    # It counts tokens, which a soft prompt does not change.
    COUNTED = auto()
    # It applies `model`, and refuses a soft prompt.
    MODEL_ONLY = auto()
    # It refuses both, or has no use for them.
    NONE = auto()


@dataclass(frozen=True)
class Rule:
    unscoped: Unscoped
    # The roles of the scoped keys that may call it.
    roles: tuple[KeyRole, ...] = ()
    body: Body = Body.SETTINGS
    adapters: Adapters = Adapters.NONE
    # `--public-metrics` opens it.
    is_metrics: bool = False


_KEY, _ADMIN = Unscoped.ANY_KEY, Unscoped.ADMIN
_TENANTS, _MANAGERS = (KeyRole.USE, KeyRole.MANAGE), (KeyRole.MANAGE,)
_TRAINERS, _SAMPLERS = (KeyRole.TRAIN,), (*_TENANTS, KeyRole.TRAIN)
PUBLIC = Rule(Unscoped.NOTHING)

_TABLE = {
    PUBLIC: """
        GET,HEAD /health  GET,HEAD,POST /ping  GET,HEAD /ready  GET,HEAD /readyz
        GET /ui  GET /ui/  GET /ui/{name}
    """,
    Rule(_KEY, (KeyRole.MONITOR,), is_metrics=True): "GET /metrics  GET /metrics/",
    Rule(_KEY, tuple(KeyRole)): """
        GET /v1/caller  GET /version  GET /openapi.json  GET /docs  GET /docs/oauth2-redirect
        GET /redoc  GET /static/{file}
    """,
    # Requests for the model.
    Rule(_KEY, _SAMPLERS, Body.PROMPTS, Adapters.APPLIED): """
        POST /v1/completions  POST /v1/chat/completions
    """,
    Rule(_KEY, _TENANTS, Body.PROMPTS, Adapters.APPLIED): """
        POST /v1/chat/completions/batch  POST /v1/responses  POST /v1/messages  POST /invocations
        POST /generative_scoring
    """,
    Rule(_KEY, _TRAINERS, Body.PROMPTS, Adapters.APPLIED): "POST /inference/v1/generate",
    Rule(_ADMIN, (), Body.PROMPTS, Adapters.APPLIED): "POST /v1/activations",
    Rule(_KEY, _SAMPLERS, Body.PROMPTS, Adapters.COUNTED): "POST /tokenize",
    Rule(_KEY, _TENANTS, Body.PROMPTS, Adapters.COUNTED): "POST /v1/messages/count_tokens",
    Rule(_KEY, _SAMPLERS, Body.PROMPTS, Adapters.MODEL_ONLY): "POST /detokenize",
    Rule(_KEY, _TENANTS, Body.PROMPTS, Adapters.MODEL_ONLY): """
        POST /classify  POST /v1/systemone  POST /v1/decisions  POST /cohere/v2/chat
        POST /v1/embeddings  POST /v1/moderations  POST /score  POST /v1/score
        POST /rerank  POST /v1/rerank  POST /v2/rerank  POST /v2/embed
    """,
    Rule(_KEY, (), Body.PROMPTS, Adapters.MODEL_ONLY): """
        POST /v1/completions/derender  POST /v1/chat/completions/derender
    """,
    Rule(_KEY, (), Body.PROMPTS): """
        POST /v1/completions/render  POST /v1/chat/completions/render  POST /v1/responses/render
        POST /v1/messages/render  POST /cohere/v2/chat/render
    """,
    Rule(_KEY, _SAMPLERS): "GET /v1/models  GET /v1/models/{model:path}",
    Rule(_KEY, _TENANTS): """
        GET /v1/responses/{response_id}  POST /v1/responses/{response_id}/cancel  POST /v1/feedback
    """,
    Rule(_KEY): """
        GET /load  GET /tokenizer_info  GET /health_generate  GET /inference/v1/render_fingerprint
    """,
    # The adapters, and what is recorded of them.
    Rule(_ADMIN, _TENANTS): """
        GET /v1/adapters  GET /v1/adapters/{name:path}  GET /v1/slots  GET /v1/events  GET /v1/usage
        GET /v1/figures/{name:path}
    """,
    Rule(_ADMIN, _MANAGERS, Body.UPLOAD): """
        PUT /v1/adapters/{name:path}  PUT /v1/drafts/{name:path}
    """,
    Rule(_ADMIN, _MANAGERS, Body.STATE): "POST /v1/apply",
    Rule(_ADMIN, _MANAGERS): """
        PATCH,DELETE /v1/adapters/{name:path}  POST /v1/adapters/{name:path}/rollback
        GET /v1/exports/{name:path}  GET /v1/replicas  POST /v1/marks
        PUT /v1/comparisons/{name:path}  PUT,POST,DELETE /v1/rollouts/{name:path}
    """,
    # The engine.
    Rule(_ADMIN, _TRAINERS): """
        POST /v1/load_lora_adapter  POST /v1/unload_lora_adapter  POST /load_lora_adapter
        POST /pause  POST /resume  GET /is_paused  POST /sleep  POST /wake_up  GET /is_sleeping
        GET /server_info
    """,
    Rule(_ADMIN): """
        GET,POST /v1/keys  PATCH,DELETE /v1/keys/{name}  POST /v1/keys/{name}/rotate
        GET,PATCH /v1/quotas
        GET /v1/backup  GET /v1/store-check  GET,POST,DELETE /v1/purge
        POST /abort_requests  POST /inference/v1/abort_requests  GET /kv_event_sources
        POST /start_profile  POST /stop_profile  POST /release_kv_cache_memory
        POST /reset_prefix_cache  POST /reset_mm_cache  POST /reset_encoder_cache
        POST /checkpoint/prepare  POST /checkpoint/restore  GET /checkpoint/status
        POST /fault_tolerance/apply  GET /fault_tolerance/status
        POST /v1/fault_tolerance/apply  GET /v1/fault_tolerance/status
        POST /scale_elastic_ep  POST /is_scaling_elastic_ep  GET /get_world_size  GET /weight_info
    """,
    Rule(_ADMIN, (), Body.PROMPTS): """
        POST /collective_rpc  POST /init_weight_transfer_engine
        POST /shutdown_weight_transfer_engine
        POST /start_weight_update  POST /start_draft_weight_update  POST /update_weights
        POST /finish_weight_update  POST /update_weight_version  POST /weight_checker
    """,
}
# By method and path, as a router has them.
ROUTES = {
    (method, path): rule
    for rule, routes in _TABLE.items()
    for methods, path in re.findall(r"(\S+) (\S+)", routes)
    for method in methods.split(",")
}
PATHS = frozenset(path for _, path in ROUTES)
_PATTERNS = [(method, compile_path(path)[0], rule) for (method, path), rule in ROUTES.items()]


def rule_of(scope: Scope) -> Rule | None:
    """None for a route that is closed."""
    asked, path = scope["method"], get_route_path(scope)
    fitting = (rule for method, form, rule in _PATTERNS if method == asked and form.fullmatch(path))
    return ROUTES.get((asked, path)) or next(fitting, None)


def methods_of(scope: Scope) -> list[str]:
    """Those that the table has for the request's path."""
    return sorted(
        {method for method, form, _ in _PATTERNS if form.fullmatch(get_route_path(scope))}
    )
