"""The server as a Ray Serve application. `configs/ray.yaml` deploys it."""

from adapter_server.ray_serve.application import build

__all__ = ["build"]
