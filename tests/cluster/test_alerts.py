"""The chart's alerts, run by the real `promtool`."""

import subprocess

import pytest
import yaml

from tests.support.chart import CHART, helm, rendered
from tests.support.services import RIGS

pytestmark = pytest.mark.slow
MONITORED = {"serviceMonitor": {"enabled": True, "labels": {"release": "p"}}, "publicMetrics": True}
POD = {"job": "test", "namespace": "default", "instance": "pod"}
# A value for each minute of an hour, with some trouble that passes.
HEALTHY = {
    "up": "1x50 0 0 1x10",
    "adapter_server_catalog_up": "1x30 0 1x30",
    "adapter_server_finished_requests_total": "0+100x60",
    "adapter_server_failed_requests_total": "0+2x60",
    "adapter_server_load_failures_total": "3x60",
    "vllm:num_requests_waiting": "0x52 500x8",
    "adapter_server_engine_state": "1x52 0x8",
    "adapter_server_store_free_bytes": "50x60",
    "adapter_server_store_disk_bytes": "100x60",
    "adapter_server_backup_timestamp_seconds": "0x60",
}
# What differs from that, and the alerts that then fire.
CASES = [
    ({}, []),
    ({"up": "1x40 0x20"}, ["Down"]),
    ({"up": "1x20 0x40"}, ["Down", "ReplicaDown"]),
    ({"up": "1x20 stale"}, ["Down"]),
    ({"adapter_server_catalog_up": "1x55 0x5"}, ["CatalogUnreachable"]),
    ({"adapter_server_failed_requests_total": "0x45 0+10x15"}, ["RequestsFailing"]),
    (
        {
            "adapter_server_failed_requests_total": "0x52 1x8",
            "adapter_server_finished_requests_total": "0x52 1x8",
        },
        [],
    ),
    ({"adapter_server_load_failures_total": "0x55 1x5"}, ["AdapterCannotLoad"]),
    ({"vllm:num_requests_waiting": "0x40 50x20"}, ["QueueLong"]),
    ({"adapter_server_engine_state": "1x40 0x20"}, ["EngineStopped"]),
    ({"adapter_server_store_free_bytes": "50x40 5x20"}, ["DiskAlmostFull"]),
]


def promtool(*arguments, cwd=None):
    command = [RIGS / "promtool/usr/bin/promtool", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    assert result.returncode == 0, result.stdout + result.stderr


def case(changed, firing, interval="1m", at="60m"):
    """Another release in the same Prometheus is in all kinds of trouble."""

    def series(name, labels, values):
        labels = labels | ({"state": "running"} if name.endswith("state") else {})
        selector = ",".join(f'{key}="{value}"' for key, value in labels.items())
        return {"series": f"{name}{{{selector}}}", "values": values}

    ours = [series(name, POD, values) for name, values in (HEALTHY | changed).items()]
    theirs = [series(name, POD | {"namespace": "other"}, "0x60") for name in HEALTHY]
    expected = [{"labels": f'{{alertname="AdapterServer{name}"}}', "value": 1} for name in firing]
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    check = {"expr": query, "eval_time": at, "exp_samples": expected}
    return {"interval": interval, "input_series": ours + theirs, "promql_expr_test": [check]}


def test_each_fires_for_its_trouble_and_for_no_other(tmp_path):
    rule = rendered(MONITORED)["PrometheusRule"]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rule["spec"]))
    cases = [case(*each) for each in CASES]
    steady = dict.fromkeys(HEALTHY, "1x500")
    for backups, firing in (
        ("0x500", []),
        # The replica that sent the only backup has been restarted since.
        ("0 300x10 0x500", ["BackupOverdue"]),
        ("0 300x200 60000x300", []),
    ):
        changed = steady | {"adapter_server_backup_timestamp_seconds": backups}
        cases.append(case(changed, firing, "4m", "28h"))
    (tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": cases})
    )
    promtool("test", "rules", "test.yaml", cwd=tmp_path)

    rules = rule["spec"]["groups"][0]["rules"]
    tested = {f"AdapterServer{name}" for _, firing in CASES for name in (*firing, "BackupOverdue")}
    assert {each["alert"] for each in rules} == tested
    assert all(20 < len(each["annotations"]["action"]) < 120 for each in rules)
    assert rule["metadata"]["labels"]["release"] == "p"


def test_the_file_serves_without_the_chart_and_the_values_choose():
    promtool("check", "rules", CHART / "files/alerts.yaml")
    assert "PrometheusRule" not in rendered({}) | rendered(
        MONITORED | {"alerts": {"enabled": False}}
    )
    alerts = {"enabled": True, "job": "mine", "disabled": ["AdapterServerDown"]}
    first, *_ = rendered({"alerts": alerts})["PrometheusRule"]["spec"]["groups"][0]["rules"]
    assert first["expr"] == 'up{job="mine", namespace="default"} == 0'
    assert "[Dwon]" in helm(["template", "a"], {"alerts": alerts | {"disabled": ["Dwon"]}}).stderr
