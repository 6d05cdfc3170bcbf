"""About a minute of `python -m benchmarks.crowd`."""

from benchmarks.crowd.loud import KINDS
from benchmarks.crowd.requests import Request
from benchmarks.crowd.rounds import CROWD, ENV, FLAGS, QUIET, Rounds
from benchmarks.crowd.shrink import shrink
from benchmarks.crowd.tenants import ADMIN_KEY
from tests.support.server import Server


def test_requests_answer_in_a_crowd_as_they_do_alone(llama_zoo, hostile):
    with Server([*llama_zoo.flags(), *FLAGS], ENV, ADMIN_KEY) as server:
        rounds = Rounds(server, llama_zoo, hostile, seed=12)
        for kind in [*KINDS, *[None] * 14]:
            noise = rounds.tenants.noise(kind) if kind else QUIET
            assert rounds.judge(rounds.draw(), "crowd", noise) == []
    counts = rounds.counts
    assert min(counts["compared"], counts["status 200"]) > counts["requests"] / 2


def test_a_failure_shrinks_to_the_requests_and_fields_that_cause_it():
    crowd = [Request("/", {"at": at, "other": 0}) for at in range(CROWD)]
    case = shrink(crowd, lambda some: {3, 29} <= {request.body.get("at") for request in some})
    assert [request.body for request in case] == [{"at": 3}, {"at": 29}]
