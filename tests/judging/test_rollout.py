"""`rollout` on a live server with traffic."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.judging.conftest import ADMIN_KEY, LESSONS, traffic
from tests.support.server import wait_until

# The two cores are shared with other tests, so no latency here is the version's own.
QUICK = ("--hold", "1s", "--min-requests", 5, "--max-latency-increase", 100)


@pytest.fixture
def prompts(llama_zoo):
    return llama_zoo.prompts["twin-a"], llama_zoo.prompts["twin-b"]


@contextmanager
def started(server, client, name, *flags):
    words = ["rollout", name, 2, *flags, "--url", server.url, "--key", ADMIN_KEY]
    command = [sys.executable, "-m", "adapter_server", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: client.get_adapter(name).traffic)
            yield process
        finally:
            process.kill()


def test_a_better_version_is_compared_and_raised_in_steps(
    server, cli, client, versions, data, good, llama_zoo
):
    name, seen = versions(llama_zoo.loras["qv"], good), set()
    with traffic(server, name, lambda reply: seen.add(reply.status_code)):
        ran = cli("rollout", name, 2, "--steps", "20,50%,100", "--data", data(LESSONS), *QUICK)
    assert (ran.code, seen) == (0, {200})
    assert f"{name}@2 is better" in ran.out and "version 2 is current" in ran.out
    steps = [(e.after["current"], e.after["traffic"]) for e in client.list_events(name)[2:]]
    assert steps == [(1, {"1": 80, "2": 20}), (1, {"1": 50, "2": 50}), (2, {})]
    assert "is current already" in cli("rollout", f"{name}@2").out
    assert client.rollback_adapter(name).version == 1


def test_a_worse_or_undecided_comparison_gives_no_traffic(
    cli, client, versions, data, good, llama_zoo
):
    name = versions(good, llama_zoo.loras["qv"])
    assert cli("rollout", name, 2, "--data", data(LESSONS), *QUICK).code == 1
    ran = cli("rollout", name, 2, "--data", data(LESSONS[:2]), *QUICK)
    assert (ran.code, "too few rows" in ran.err) == (2, True)
    assert cli("rollout", name, 2, "--steps", 100).code == 2
    assert [event.action for event in client.list_events(name)] == ["add", "stage"]


def test_failures_give_the_traffic_back(server, cli, client, versions, llama_zoo, hostile):
    name = versions(llama_zoo.prompts["short"], hostile["diverged"])
    with traffic(server, name):
        ran = cli("rollout", name, 2, "--steps", "30,100", *QUICK)
    assert (ran.code, "version 2 fails more often: 100.0%" in ran.out) == (1, True)
    found = client.get_adapter(name)
    assert (found.version, found.traffic, found.versions[1].figures.mistakes) == (1, {}, 0)
    ran = cli("rollout", name, 2, *QUICK)
    assert (ran.code, "give --again" in ran.out) == (1, True)
    assert "nothing has changed" in client.rollback_adapter(name).warnings[0]


def test_the_server_acts_on_bad_feedback_after_the_command_is_killed(
    server, client, versions, prompts
):
    def rate(reply):
        is_old = reply.headers["X-Adapter-Versions"].endswith("@1")
        server.post("/v1/feedback", id=reply.json()["id"], score=is_old)

    name = versions(*prompts)
    with started(server, client, name, "--steps", "50,100", "--max-latency-increase", 100):
        pass
    with traffic(server, name, rate):
        wait_until(lambda: not client.get_adapter(name).traffic)
    found = client.get_adapter(name)
    assert (found.version, "gets worse feedback" in found.rollout.reason) == (1, True)
    assert client.list_events(name)[-1].actor == "the server"


def test_it_waits_for_evidence_and_goes_on_after_a_kill(server, cli, client, versions, prompts):
    name = versions(*prompts)
    # Requests that name a version are no evidence, and neither are callers' mistakes.
    with (
        started(server, client, name, "--steps", "40,60,100", *QUICK),
        traffic(server, f"{name}@2"),
        traffic(server, name, prompt="a" * 600),
    ):
        wait_until(lambda: client.get_adapter(name).waiting_for.startswith("5 more answers"))
    first = client.get_adapter(name)
    with traffic(server, name):
        wait_until(lambda: client.get_adapter(name).waiting_for == "its command to go on")
        assert client.get_adapter(name).traffic == first.traffic == {1: 60, 2: 40}
        ran = cli("rollout", name, 2, "--json")
    ended = ran.json["adapter"]
    assert (ran.code, ended["version"], ended["rollout"]["id"]) == (0, 2, first.rollout.id)
    assert len(client.list_events(name)) == 5


def test_without_evidence_it_gives_up_unless_told_to_go_on(cli, client, versions, prompts):
    name = versions(*prompts)
    ran = cli("rollout", name, 2, "--hold", 0, "--max-wait", 0)
    assert (ran.code, "waited too long for 30 more answers" in ran.out) == (1, True)
    assert client.get_adapter(name).traffic == {}
    assert cli("rollout", name, 2, "--hold", 0, "--steps", "5,100", "--allow-no-evidence").code == 0
    assert client.get_adapter(name).version == 2


def test_someone_elses_change_stands(server, client, versions, prompts, llama_zoo):
    name = versions(*prompts)
    with started(server, client, name) as process, ThreadPoolExecutor(1) as pool:
        client.update_adapter(name, labels={"a": "b"})
        assert client.get_adapter(name).rollout.is_running
        client.add_adapter(name, llama_zoo.prompts["short"])
        assert "admin has changed where the traffic goes" in pool.submit(
            process.stdout.read
        ).result(60)
        assert process.wait() == 1
    found = client.get_adapter(name)
    assert (found.version, found.traffic) == (3, {})


def test_a_running_rollout_is_compared_when_asked_and_stopped_only_by_its_version(
    cli, client, versions, data, good, llama_zoo
):
    name = versions(good, llama_zoo.loras["qv"])
    client.start_rollout(name, 2)
    assert cli("rollout", name, 3, "--stop").code == 2
    assert client.get_adapter(name).rollout.is_running
    assert cli("rollout", name, 2, "--data", data(LESSONS), *QUICK).code == 1
    assert client.get_adapter(name).traffic == {}
