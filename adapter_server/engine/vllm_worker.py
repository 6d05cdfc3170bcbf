"""A class for `--worker-cls` must extend this one."""

from adapter_server.bridge.worker.worker import AdapterWorker

__all__ = ["AdapterWorker"]
