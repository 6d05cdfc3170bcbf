"""What Kubernetes, its operators and a release pipeline do with two replicas."""

import signal

import httpx
import pytest

from adapter_server import Client, RefusalError
from tests.cluster.conftest import ADMIN_KEY
from tests.support.loads import PROMPT, is_right, listed, load, unload
from tests.support.server import run_cli, wait_until

pytestmark = pytest.mark.slow


def test_the_probes_pass_without_a_key(pods, llama_zoo):
    for pod in pods:
        (port,) = pod.container["ports"]
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            asked = pod.container[probe]["httpGet"]
            url = f"http://127.0.0.1:{port['containerPort']}{asked['path']}"
            assert asked["port"] == port["name"] and httpx.get(url, trust_env=False).is_success
        assert is_right(llama_zoo, "patterned", pod.complete("given", PROMPT))


def test_an_operator_lists_loads_and_unloads_pod_by_pod_and_loses_nothing(pods, llama_zoo):
    one, other = pods
    stored = one.add("stored", llama_zoo.loras["wide"])
    for pod in pods:
        assert "operated" not in listed(pod)
        load(pod, "operated", llama_zoo.loras["qv"]).raise_for_status()
        assert (listed(pod)["operated"]["parent"], listed(pod)["operated"]["root"]) == (
            "base",
            "operated",
        )
    assert [unload(one, name).status_code for name in ("operated", "stored")] == [200, 404]
    assert "operated" not in listed(one)
    assert is_right(llama_zoo, "qv", other.complete("operated", PROMPT))
    for pod in pods:
        assert pod.show("stored")["etag"] == stored["etag"]
        assert is_right(llama_zoo, "wide", pod.complete("stored", PROMPT))

    def held():
        replicas = Client(one.url, ADMIN_KEY).list_replicas()
        return [(each.transient, "stored" in each.resident) for each in replicas]

    wait_until(lambda: held() == [([], True), (["operated"], True)])
    unload(other, "operated").raise_for_status()


def test_a_change_elsewhere_shows_only_once_a_transient_load_is_gone(pods, llama_zoo):
    one, other = pods
    load(other, "hidden", llama_zoo.loras["qv"]).raise_for_status()
    one.add("hidden", llama_zoo.loras["wide"])
    Client(one.url, ADMIN_KEY).wait_for_replicas()
    assert is_right(llama_zoo, "qv", other.complete("hidden", PROMPT))
    unload(other, "hidden").raise_for_status()
    assert is_right(llama_zoo, "wide", other.complete("hidden", PROMPT))


def test_a_train_key_may_come_in_the_url_as_from_trl(pods, llama_zoo):
    key = Client(pods[0].url, ADMIN_KEY).create_key("trl", role="train").key
    for password, status in ((key, 200), ("wrong", 401)):
        url = pods[0].url.replace("://", f"://trl:{password}@")
        assert httpx.get(f"{url}/server_info", trust_env=False).status_code == status
    push = {"lora_name": "trl-policy-v1", "lora_path": str(llama_zoo.loras["qv"])}
    with httpx.Client(base_url=pods[0].url, auth=("trl", key), trust_env=False, timeout=60) as trl:
        for route, body, status in (
            ("/pause?mode=keep&clear_cache=false", None, 200),
            ("/v1/load_lora_adapter", push, 200),
            ("/resume", None, 200),
            ("/v1/completions", {"model": "trl-policy-v1", "prompt": PROMPT}, 200),
            ("/v1/unload_lora_adapter", {"lora_name": "trl-policy-v1"}, 200),
            ("/v1/load_lora_adapter", push | {"lora_path": "org/on-the-hub"}, 403),
            ("/v1/keys", {"name": "more", "role": "monitor"}, 403),
        ):
            assert trl.post(route, json=body).status_code == status, route
        trl.post("/v1/load_lora_adapter", json=push).raise_for_status()
        other = Client(pods[0].url, ADMIN_KEY).create_key("other", "other/", "train").key
        for secret, status in ((other, 404), (key, 200)):
            reply = trl.post("/v1/unload_lora_adapter", json=push, auth=("trl", secret))
            assert reply.status_code == status


def test_a_caller_waits_until_every_live_replica_has_a_change(pods, llama_zoo):
    one, other = pods
    client = Client(one.url, ADMIN_KEY)
    for source in ("qv", "wide", "patterned", "qv"):
        client.add_adapter("awaited", llama_zoo.loras[source])
        assert len(client.wait_for_replicas()) == 2
        assert is_right(llama_zoo, source, other.complete("awaited", PROMPT))
    other.process.send_signal(signal.SIGSTOP)
    try:
        client.rollback_adapter("awaited")
        with pytest.raises(RefusalError, match="lack a change"):
            client.wait_for_replicas(1)
        # It counts as dead after a while.
        assert len(client.wait_for_replicas(30)) == 1
    finally:
        other.process.send_signal(signal.SIGCONT)
    wait_until(lambda: len(client.list_replicas()) == 2)
    said = run_cli("replicas", "--wait", 10, "--url", one.url, "--admin-key", ADMIN_KEY).stdout
    assert said.count("has all") == 2
