"""The Grafana dashboard and the alerts against what a server exposes."""

import json
import re
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import ROOT

_FUNCTIONS = {"by", "histogram_quantile", "label_values", "max", "rate", "sum", "topk"}


def test_every_metric_and_label_that_it_names_exists(server, folders):
    server.add("charted", folders["qv"])
    server.complete("charted", [5, 6])
    exposed = defaultdict(lambda: {"instance"})  # Prometheus adds that one.
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for sample in family.samples:
            exposed[sample.name].update(sample.labels)

    dashboard = json.loads((ROOT / "configs/grafana.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    queries = [" ".join([t["expr"], *re.findall(r"{{(\w+)}}", t["legendFormat"])]) for t in targets]
    queries += [v["query"] for v in dashboard["templating"]["list"] if v["type"] == "query"]
    assert len(queries) > 10
    for query in queries:
        words = set(re.findall(r"[a-z][\w:]*", re.sub(r'"[^"]*"|\[.*?\]', "", query))) - _FUNCTIONS
        metrics = words & exposed.keys()
        assert metrics, query
        assert all(words - metrics <= exposed[metric] for metric in metrics), query


def test_every_metric_that_an_alert_names_exists_before_any_trouble(server):
    alerts = (ROOT / "configs/helm/files/alerts.yaml").read_text()
    named = set(re.findall(r"adapter_server_\w+|vllm:\w+", alerts))
    assert len(named) > 8
    values = {name: server.metric(name) for name in named}
    assert values["adapter_server_catalog_up"] == values["adapter_server_engine_state"] == 1
    assert 0 < values["adapter_server_store_free_bytes"] < values["adapter_server_store_disk_bytes"]
