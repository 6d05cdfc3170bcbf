"""The real LiteLLM proxy, vllm-router and Cohere client on loopback. None of them may fetch."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import yaml

from tests.support.server import wait_until
from tests.support.services import RIGS, free_ports

_OWN_COPIES = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS")
_OFFLINE = {f"LITELLM_LOCAL_{name}": "True" for name in (*_OWN_COPIES, "POLICY_TEMPLATES")}
GATEWAY_KEY = "sk-gateway-of-the-tests"

_COHERE = """
import json, sys, cohere
url, key, body = sys.argv[1:]
clients = (kind(key, base_url=url) for kind in (cohere.Client, cohere.ClientV2))
replies = (client.rerank(**json.loads(body)).results for client in clients)
print(json.dumps([[[r.index, r.relevance_score] for r in results] for results in replies]))
"""


def cohere_reranks(url, key, body):
    """The index and score of each result, from both versions of the client."""
    command = [sys.executable, "-c", _COHERE, str(url), key, json.dumps(body)]
    env = os.environ | {"PYTHONPATH": str(RIGS / "routers")}
    return json.loads(subprocess.check_output(command, env=env, timeout=120))


def vllm_router(urls):
    (metrics_port,) = free_ports(1)
    flags = ["--worker-urls", *urls, "--policy", "round_robin"]
    flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port]
    return _running("vllm-router", [*flags, "--worker-startup-check-interval", 1], "/health", {})


@contextmanager
def litellm(urls, key):
    """As docs/tenants.md configures it, with one entry for each replica."""
    params = {"model": "hosted_vllm/acme/*", "api_key": "os.environ/ACME_KEY"}
    models = [
        {"model_name": "acme/*", "litellm_params": params | {"api_base": f"{url}/v1"}}
        for url in urls
    ]
    env = {"ACME_KEY": key, "LITELLM_MASTER_KEY": GATEWAY_KEY, "HF_HUB_OFFLINE": "1", **_OFFLINE}
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "litellm.yaml")).write_text(yaml.safe_dump({"model_list": models}))
        flags = ["--config", config, "--telemetry", "False"]
        with _running("litellm", flags, "/health/liveliness", env) as url:
            yield url


@contextmanager
def _running(program, flags, probe, env):
    (port,) = free_ports(1)
    command = [
        sys.executable,
        RIGS / "routers/bin" / program,
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    env = os.environ | {"PYTHONPATH": str(RIGS / "routers"), **env}
    url = f"http://127.0.0.1:{port}"

    def is_up():
        assert process.poll() is None, f"{program} has exited"
        with suppress(httpx.TransportError):
            return httpx.get(url + probe, trust_env=False).is_success

    with psutil.Popen(
        list(map(str, [*command, *flags])), env=env, stdin=subprocess.DEVNULL
    ) as process:
        try:
            wait_until(is_up, 180)
            yield url
            ends = (end for each in process.net_connections() for end in (each.laddr, each.raddr))
            assert {end.ip for end in ends if end} == {"127.0.0.1"}
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()
