"""What `adapter-server bench` sends and counts. Speed itself is for the benchmarks."""

import json
from collections import Counter

from adapter_server.bench.load import Spread, run_load
from adapter_server.bench.workload import Workload
from adapter_server.client.api import Connection
from tests.live.conftest import API_KEY
from tests.support.server import run_cli


def bench(server, *flags):
    sizes = ["--requests", 6, "--concurrency", 3, "--new-tokens", 4]
    return run_cli("bench", *sizes, *flags, "--url", server.url, "--api-key", API_KEY)


def test_it_loads_the_chosen_models(server, folders):
    for name, source in [("load-a", "qv"), ("load-b", "short"), ("idle", "twin-a")]:
        server.add(name, folders[source])
    result = json.loads(bench(server, "load-*", "base", "--json").stdout)
    assert (result["answered"], result["failures"]) == (6, {})
    assert round(result["tokens_per_second"] * result["seconds"]) == 24
    assert result["first_token_ms"]["median"] <= result["first_token_ms"]["p99"]
    uses = [server.show(name)["use"]["requests"] for name in ("load-a", "load-b", "idle")]
    assert uses == [2, 2, 0]


def test_failed_requests_are_reported_and_not_timed(server):
    result = bench(server, "base", "missing")
    assert result.returncode == 1
    assert "3 of 6 requests answered" in result.stdout
    assert "3 failed: 404: no model is named 'missing'" in result.stdout
    assert "no model matches 'x*'" in bench(server, "x*").stderr


def test_a_unicode_line_separator_in_an_answer_does_not_end_its_event(server):
    (body,) = Workload(["base"], requests=1, new_tokens=6).bodies()
    body["structured_outputs"] = {"choice": ["\u2028" * 4]}
    result = run_load(Connection(server.url, API_KEY, ""), [body], 1)
    assert (result.answered, result.failures) == (1, {})


def test_zipf_traffic_and_percentiles():
    bodies = Workload(list("abcd"), "zipf", requests=5000, seed=0).bodies()
    counts = Counter(body["model"] for body in bodies)
    assert [round(counts["a"] / counts[name]) for name in "abcd"] == [1, 2, 3, 4]
    assert len({tuple(body["prompt"]) for body in bodies}) == 5000
    assert Spread.of(range(1, 201)) == Spread(100.5, 198)
