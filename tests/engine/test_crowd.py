"""About a minute of `python -m benchmarks.crowd`."""

from collections import Counter

from benchmarks.crowd.requests import Request
from benchmarks.crowd.rounds import CROWD, ENV, FLAGS, add_models, judge, requests_for
from benchmarks.crowd.shrink import shrink
from tests.support.server import Server


def test_requests_answer_in_a_crowd_as_they_do_alone(llama_zoo, hostile):
    counts = Counter()
    with Server([*llama_zoo.flags(), *FLAGS], ENV) as server:
        requests = requests_for(server, add_models(server, llama_zoo, hostile), seed=12)
        for _ in range(25):
            assert judge(server, [requests.draw() for _ in range(CROWD)], "crowd", counts) == []
    assert min(counts["compared"], counts["status 200"]) > counts["requests"] / 2


def test_a_failure_shrinks_to_the_requests_and_fields_that_cause_it():
    crowd = [Request("/", {"at": at, "other": 0}) for at in range(CROWD)]
    case = shrink(crowd, lambda some: {3, 29} <= {request.body.get("at") for request in some})
    assert [request.body for request in case] == [{"at": 3}, {"at": 29}]
