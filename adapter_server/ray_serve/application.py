"""Binds the two deployments to their settings."""

from argparse import ArgumentError, ArgumentParser
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from ray import serve

from adapter_commons.errors import StartupError
from adapter_server.http.body_limit import BodySizes
from adapter_server.ray_serve.ingress import Ingress
from adapter_server.ray_serve.options import ONGOING_REQUESTS
from adapter_server.ray_serve.replica import Replica
from adapter_server.startup.config_file import as_flags
from adapter_server.startup.flags import add_adapter_flags

# The flags that start with these set up the HTTP server of `serve`, which a replica does not run.
_SET_ON_THE_PROXY = (
    *("host", "port", "uds", "root_path", "ssl_", "enable_ssl_", "h11_"),
    *("uvicorn_", "disable_uvicorn_", "disable_access_log_"),
)
# Ray logs an application's args, and shows them in its dashboard.
_SECRETS = {
    "admin_key": "ADAPTER_SERVER_ADMIN_KEY",
    "api_key": "VLLM_API_KEY",
    "hf_token": "HF_TOKEN",
}
_OPTIONS = {"max_ongoing_requests": ONGOING_REQUESTS, "graceful_shutdown_timeout_s": 30}


def build(args: Mapping[str, Any]) -> Any:
    """`args` has the keys of a YAML file for `serve`. A replica refuses those that it lacks."""
    settings = _settings(args)
    for key in ("model", "catalog", "store"):
        if not settings.get(key):
            raise StartupError(f"the application's args have no `{key}`; see configs/ray.yaml")
    model = str(settings.pop("model"))
    names = settings.get("served_model_name") or model
    base_names = list(map(str, names if isinstance(names, list) else [names]))

    # By default, Ray notices a dead replica late.
    replicas = serve.deployment(Replica, health_check_period_s=2, **_OPTIONS)
    ingress = serve.deployment(serve.ingress()(Ingress), **_OPTIONS)
    return ingress.bind(replicas.bind(model, settings), base_names, _body_sizes(settings))


def _settings(args: Mapping[str, Any]) -> dict[str, Any]:
    settings = {}
    for key, value in args.items():
        stem, dot, field = key.removeprefix("--").partition(".")
        name = stem.replace("-", "_") + dot + field
        if name in settings:
            raise StartupError(f"the application's args have `{key}` twice; give it once")
        if value is None:
            raise StartupError(f"the application's `{key}` has no value; give one, or remove it")
        if name in _SECRETS:
            raise StartupError(f"Ray logs `{key}`; change it, and set {_SECRETS[name]} instead")
        if name == "catalog" and urlsplit(str(value)).password:
            raise StartupError("Ray logs the catalog's password; change it, and set PGPASSWORD")
        if name.startswith(_SET_ON_THE_PROXY):
            raise StartupError(f"Ray's proxy takes the connections; move `{key}` to http_options")
        if name == "shutdown_timeout":
            raise StartupError(
                f"Ray drains the replicas; set their graceful_shutdown_timeout_s, and not `{key}`"
            )
        settings[name] = value
    return settings


def _body_sizes(settings: Mapping[str, Any]) -> BodySizes:
    parser = ArgumentParser(exit_on_error=False)
    add_adapter_flags(parser)
    own = {key: settings[key] for key in settings.keys() & {"max_request_mib", "max_adapter_mib"}}
    try:
        sizes = parser.parse_args(list(as_flags(parser, own, "the application's args")))
    except ArgumentError as error:
        raise StartupError(f"{error}; correct the application's args") from error
    return BodySizes(sizes.max_request_mib * 2**20, sizes.max_adapter_mib * 2**20)
