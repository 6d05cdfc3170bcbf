from prometheus_client import CollectorRegistry

from adapter_server.serving.usage import MAX_LABELS, OTHER_LABEL, Usage


def test_labels_are_bounded_and_a_removed_name_frees_its_own():
    registry = CollectorRegistry()
    usage = Usage(registry)

    def requests(label):
        return registry.get_sample_value("adapter_server_requests_total", {"adapter": label})

    def use(name):
        with usage.request(name, lambda: False):
            usage.record_run(name, 1, 1, 0.1)

    for number in range(MAX_LABELS + 30):
        use(f"a{number}")
    labels = {
        sample.labels["adapter"] for metric in registry.collect() for sample in metric.samples
    }
    assert (len(labels), requests(OTHER_LABEL)) == (MAX_LABELS + 1, 30)
    assert usage.of(f"a{MAX_LABELS + 1}").requests == 1

    usage.forget("a0")
    use("new")
    assert (requests("a0"), requests("new")) == (None, 1)
