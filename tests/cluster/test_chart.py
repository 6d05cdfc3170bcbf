import pytest

from tests.support.chart import helm, rendered

pytestmark = pytest.mark.slow
SHARED = {"catalog": "postgresql://a@db/a", "bucket": "s3://a/b"}
EVERYTHING = {
    "replicas": 3,
    "store": SHARED,
    "gpus": 2,
    "args": ["--max-model-len", 1000000, "--chat-template", "{{ 'a' }}: \"b\"\n"],
    "env": {"A": 1, "B": "c: d"},
    "serviceMonitor": {"enabled": True, "secretKey": "MONITOR", "labels": {"release": "p"}},
    "podLabels": {"pool": "a"},
    "volumes": [{"name": "runs", "emptyDir": {}}],
    "volumeMounts": [{"name": "runs", "mountPath": "/runs"}],
}


@pytest.mark.parametrize("values", [{}, EVERYTHING])
def test_it_lints(values):
    result = helm(["lint", "--strict"], values)
    assert result.returncode == 0, result.stdout


def test_a_local_store_gets_a_volume_and_one_pod_at_a_time():
    found = rendered({})
    spec = found["Deployment"]["spec"]
    claim = spec["template"]["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"]
    assert claim == found["PersistentVolumeClaim"]["metadata"]["name"]
    assert spec["strategy"]["type"] == "Recreate"
    assert "need a shared store" in helm(["template", "a"], {"replicas": 2}).stderr
    assert "only together" in helm(["template", "a"], {"store": {"bucket": "s3://a"}}).stderr


def test_values_reach_the_pod_as_text_and_the_parts_find_each_other():
    found = rendered(EVERYTHING)
    pod = found["Deployment"]["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert container["args"][-5:] == ["--tensor-parallel-size=2", *map(str, EVERYTHING["args"])]
    assert [each["value"] for each in container["env"][:2]] == ["1", "c: d"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 2, "memory": "16Gi"}
    mounted = {mount["name"] for mount in container["volumeMounts"]}
    assert (
        mounted
        == {volume["name"] for volume in pod["spec"]["volumes"]}
        == {"store", "models", "shm", "runs"}
    )
    service, monitor = found["Service"], found["ServiceMonitor"]
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert (
        monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    )
    assert monitor["metadata"]["labels"]["release"] == "p"
    assert pod["spec"]["terminationGracePeriodSeconds"] > 10 + 60


def container_of(values):
    return rendered(values)["Deployment"]["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("values", "word"),
    [
        ({"replicaCount": 2}, "replicaCount"),
        ({"store": {"catalogue": "a"}}, "catalogue"),
        ({"resources": {"limit": {"memory": "1Gi"}}}, "limit"),
        ({"transientLoads": "false"}, "transientLoads"),
        ({"store": SHARED | {"catalog": "postgresql://a:b@db/a"}}, "PGPASSWORD"),
        ({"gpus": "two"}, "gpus"),
        ({"resources": {"requests": {"memory": None}}}, "resources.requests.memory"),
        ({"serviceMonitor": {"enabled": True}}, "serviceMonitor.secretKey"),
    ],
)
def test_a_value_that_would_not_work_is_refused_by_name(values, word):
    result = helm(["template", "a"], values)
    assert result.returncode and word in result.stderr


def test_the_memory_limit_follows_the_request_unless_it_is_given():
    for resources in ({"requests": {"memory": "64Gi"}}, {"limits": {"memory": "64Gi"}}):
        limits = container_of({"resources": resources, "gpus": 0})["resources"]["limits"]
        assert limits == {"memory": "64Gi"}


def test_what_is_compiled_lies_on_a_volume():
    container = container_of({"env": {"TRITON_CACHE_DIR": "/mine"}})
    env = [(each["name"], each["value"]) for each in container["env"]]
    (mount,) = (each["mountPath"] for each in container["volumeMounts"] if each["name"] == "models")
    assert dict(env)["VLLM_CACHE_ROOT"].startswith(f"{mount}/")
    assert [value for name, value in env if name == "TRITON_CACHE_DIR"] == ["/mine"]


def test_a_pod_needs_a_key_and_opens_its_metrics_only_if_asked():
    assert {"--require-key", "--public-metrics"} & set(container_of({})["args"]) == {
        "--require-key"
    }
    values = {"publicMetrics": True, "serviceMonitor": {"enabled": True}}
    assert "--public-metrics" in container_of(values)["args"]
