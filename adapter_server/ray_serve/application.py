"""Binds the two deployments to their settings."""

from argparse import ArgumentParser
from collections.abc import Mapping
from typing import Any

from ray import serve

from adapter_commons.errors import StartupError
from adapter_server.http.body_limit import BodySizes
from adapter_server.ray_serve.ingress import Ingress
from adapter_server.ray_serve.replica import Replica
from adapter_server.startup.flags import add_adapter_flags

_SET_ON_THE_PROXY = ("host", "port", "uds", "ssl_keyfile", "ssl_certfile", "ssl_ca_certs")


def build(args: Mapping[str, Any]) -> Any:
    """`args` has the keys of a YAML file for `serve`."""
    settings = {key.replace("-", "_"): value for key, value in args.items()}
    for key in ("model", "catalog", "store"):
        if not settings.get(key):
            raise StartupError(f"the application's args have no `{key}`; see configs/ray.yaml")
    for key in settings.keys() & _SET_ON_THE_PROXY:
        raise StartupError(f"Ray's proxy takes the connections; move `{key}` to http_options")
    model = str(settings.pop("model"))
    names = settings.get("served_model_name") or model
    base_names = list(map(str, names if isinstance(names, list) else [names]))

    # Ray's defaults let five requests into a replica, and notice a dead one late.
    replicas = serve.deployment(
        Replica, max_ongoing_requests=64, health_check_period_s=2, graceful_shutdown_timeout_s=30
    )
    ingress = serve.deployment(
        serve.ingress()(Ingress), max_ongoing_requests=4096, graceful_shutdown_timeout_s=30
    )
    return ingress.bind(replicas.bind(model, settings), base_names, _body_sizes(settings))


def _body_sizes(settings: Mapping[str, Any]) -> BodySizes:
    parser = ArgumentParser()
    add_adapter_flags(parser)
    request_mib, adapter_mib = (
        int(settings.get(key) or parser.get_default(key))
        for key in ("max_request_mib", "max_adapter_mib")
    )
    return BodySizes(request_mib * 2**20, adapter_mib * 2**20)
