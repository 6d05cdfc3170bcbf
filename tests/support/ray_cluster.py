"""A Ray cluster on loopback that runs `configs/ray.yaml`, with other settings."""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import yaml

from tests.support.server import ROOT, Server
from tests.support.services import RIGS, free_ports, without_password

ADMIN_KEY = "fleet-secret"
REPLICA = "X-Adapter-Replica"
_DRIVER = """
import sys, ray
from ray.serve.scripts import cli
ray.init(address="local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1",
         object_store_memory=2**28, _temp_dir=sys.argv[1])
cli(["run", sys.argv[2]])
"""


class RayCluster(Server):
    def __init__(self, settings, env, show_log=True, **replica_options):
        # Ray's socket paths must be short.
        self._home = tempfile.TemporaryDirectory(prefix="r")
        (self._port,) = free_ports(1)
        config = yaml.safe_load((ROOT / "configs/ray.yaml").read_text())
        config["http_options"]["port"] = self._port
        (application,) = config["applications"]
        catalog, password = without_password(settings["catalog"])
        application["args"] |= settings | {"catalog": catalog}
        application["deployments"][0] |= {"ray_actor_options": {"num_cpus": 1}, **replica_options}
        self._config = Path(self._home.name, "ray.yaml")
        self._config.write_text(yaml.safe_dump(config))
        env = {
            **env,
            **password,
            "PYTHONPATH": f"{ROOT}:{RIGS / 'ray'}",
            "ADAPTER_SERVER_ADMIN_KEY": ADMIN_KEY,
            "RAY_USAGE_STATS_ENABLED": "0",
            # Ray keeps a token there.
            "HOME": self._home.name,
            "VLLM_CACHE_ROOT": os.environ.get("VLLM_CACHE_ROOT", str(Path.home() / ".cache/vllm")),
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # Both engines share this machine's cores.
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        }
        super().__init__([], env, ADMIN_KEY, show_log)

    def _command(self, _flags):
        return [sys.executable, "-c", _DRIVER, self._home.name, str(self._config)]

    def _ready_url(self):
        url = f"http://127.0.0.1:{self._port}"
        with suppress(httpx.HTTPError):
            return "Storing adapters" in self.log and len(self.replicas(url)) == 2 and url

    def replicas(self, url=""):
        """The ids of those that serve."""
        lines = self.http.get(f"{url}/metrics", timeout=10).text.splitlines()
        found = (line for line in lines if line.startswith("vllm:num_requests_running{"))
        return {line.partition('replica="')[2].partition('"')[0] for line in found}

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def replica_processes(self):
        title = "ray::ServeReplica:adapter-server:Replica"
        return [found for found in self.processes() if title in " ".join(found.cmdline())]

    def __exit__(self, *_):
        # Ray's processes leave the process group.
        started = self.processes() if self.process.poll() is None else []
        self.kill()
        for process in started:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(started, 10)
        super().__exit__()
        self._home.cleanup()
