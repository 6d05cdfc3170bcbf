"""One `/metrics` page for all replicas, since a scrape cannot choose among them."""

from collections.abc import Iterable, Mapping

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from starlette.responses import Response


class _Families(dict[str, Metric]):
    def collect(self) -> Iterable[Metric]:
        return self.values()


def merged_metrics(pages: Mapping[str, str]) -> Response:
    """`pages` has each replica's own. Its series get the label `replica`."""
    families = _Families()
    for replica, page in pages.items():
        for found in text_string_to_metric_families(page):
            family = Metric(found.name, found.documentation, found.type)
            families.setdefault(found.name, family).samples.extend(
                sample._replace(labels={**sample.labels, "replica": replica})
                for sample in found.samples
            )
    return Response(generate_latest(families), media_type=CONTENT_TYPE_PLAIN_0_0_4)
