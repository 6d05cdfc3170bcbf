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
    assert [each["value"] for each in container["env"][2:]] == ["1", "c: d"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 2}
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
