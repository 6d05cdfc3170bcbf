"""One `/metrics` page for all replicas, since a scrape cannot choose among them."""

from collections.abc import Mapping
from types import SimpleNamespace

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from starlette.responses import Response

from adapter_server.http.headers import METRICS_TYPE


def merged_metrics(pages: Mapping[str, str]) -> Response:
    """`pages` has each replica's own. Its series get the label `replica`."""
    families: dict[str, Metric] = {}
    for replica, page in pages.items():
        for found in text_string_to_metric_families(page):
            family = Metric(found.name, found.documentation, found.type)
            families.setdefault(found.name, family).samples.extend(
                sample._replace(labels={**sample.labels, "replica": replica})
                for sample in found.samples
            )
    merged = generate_latest(SimpleNamespace(collect=families.values))
    return Response(merged, media_type=METRICS_TYPE)
