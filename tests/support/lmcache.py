"""LMCache's own server on loopback, with its telemetry and its metrics port turned off."""

import json
import signal
import socket
import sys
from contextlib import suppress

from tests.support.services import RIGS, Service, free_ports

PACKAGES = RIGS / "lmcache"
# For every process that imports LMCache.
LMCACHE = {"PYTHONPATH": str(PACKAGES), "LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1"}
CHUNK = 32


class LMCache(Service):
    _STOP = signal.SIGTERM

    def __init__(self):
        assert PACKAGES.exists(), "run `make tools` first"
        super().__init__()
        (self.port,) = free_ports(1)
        self._command = [
            *("env", "-u", "LMCACHE_COORDINATOR_URL", *(f"{k}={v}" for k, v in LMCACHE.items())),
            *(sys.executable, "-m", "lmcache.v1.multiprocess.server", "--disable-observability"),
            *("--host", "127.0.0.1", "--port", self.port, "--chunk-size", CHUNK),
            *("--l1-size-gb", "0.25", "--no-l1-use-lazy", "--eviction-policy", "LRU"),
            *("--supported-transfer-mode", "auto"),
        ]

    def flags(self, role="kv_both"):
        address = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": self.port}
        settings = {"kv_connector": "LMCacheMPConnector", "kv_connector_extra_config": address}
        return ["--kv-transfer-config", json.dumps({**settings, "kv_role": role})]

    def _answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 1):
            return True
        return False
