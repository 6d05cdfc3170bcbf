"""Replace, roll back and remove, with requests in flight."""

import shutil
from contextlib import ExitStack

import pytest

from tests.live.conftest import PROMPT
from tests.support.parity import TOLERANCES, concurrently, gap_to_peft
from tests.support.server import read_choice, wait_until

EXACT = TOLERANCES["float32"]
OLD_AND_NEW = pytest.mark.parametrize(("old", "new"), [("twin-a", "twin-b"), ("wide", "qv")])


def stored(home):
    return {entry.name for entry in (home / "store" / "adapters").iterdir()}


@OLD_AND_NEW
def test_new_weights_at_the_same_name_and_path_get_no_stale_cache(
    server, home, folders, answers_as, old, new
):
    source = home / "root" / "same-path"
    name = f"team/{old}"
    for version, weights in enumerate([old, new], 1):
        shutil.copytree(folders[weights], source, dirs_exist_ok=True)
        server.http.put(f"/v1/adapters/{name}", json={"source": str(source)}).raise_for_status()
        for _ in range(2):
            assert answers_as(name, weights) == f"{name}@{version}"
    assert answers_as(f"{name}@1", old) == f"{name}@1"


@OLD_AND_NEW
def test_a_stream_ends_on_its_version_through_a_replace_and_a_remove(
    server, home, folders, llama_zoo, answers_as, old, new
):
    digest = server.add("x", folders[old])["digest"]
    with server.stream("x", PROMPT, max_tokens=350) as running:
        lines = running.iter_lines()
        first = next(lines)
        with server.paused():
            assert server.show("x")["use"]["active"] == 1
            server.http.delete("/v1/adapters/x").raise_for_status()
            gone = server.http.post("/v1/completions", json={"model": "x", "prompt": "a"})
            assert gone.status_code == 404
            replacement = server.add("x", folders[new])
            # Collection has run past the old version once this one is gone.
            spare = server.add("spare", folders["short"])["digest"]
            server.http.delete("/v1/adapters/spare")
            wait_until(lambda: spare not in stored(home))
            assert digest in stored(home)
        assert answers_as("x", new) == f"x@{replacement['version']}"
        choice = read_choice([first, *lines])
    assert running.headers["X-Adapter-Versions"] == f"x@{replacement['version'] - 1}"
    assert len(choice["token_ids"]) == 350
    assert gap_to_peft(llama_zoo, old, PROMPT, choice) <= EXACT
    wait_until(lambda: digest not in stored(home))


def test_rollback_pinning_and_the_number_of_kept_versions(server, home, folders, answers_as):
    digests = [
        server.add("r", folders[name])["digest"] for name in ("short", "twin-a", "qv", "wide")
    ]
    assert [version["version"] for version in server.show("r")["versions"]] == [2, 3, 4]
    wait_until(lambda: digests[0] not in stored(home))
    assert "name one of [2, 3, 4]" in server.refusal(
        "/v1/completions", 404, model="r@1", prompt="a"
    )

    assert server.http.post("/v1/adapters/r/rollback").json()["version"] == 3
    assert answers_as("r", "qv") == "r@3"
    assert answers_as("r@2+r", "twin-a+qv") == "r@2+r@3"
    repeated = server.post("/v1/adapters/r/rollback")
    assert repeated["version"] == 3 and "nothing has changed" in repeated["warnings"][-1]
    assert server.post("/v1/adapters/r/rollback", version=2)["version"] == 2
    assert "no version '9'" in server.refusal("/v1/adapters/r/rollback", 404, version=9)
    assert server.post("/v1/adapters/r/rollback", version=4)["digest"] == digests[3]
    assert answers_as("r", "wide") == "r@4"
    assert answers_as("base", "base") is None


def test_a_failed_replace_keeps_the_old_version_and_a_retry_works(server, folders, answers_as):
    version = server.add("kept", folders["short"])["version"]
    refused = server.upload("kept", folders["long"])
    assert refused.status_code == 400
    assert "100 virtual tokens but slots hold 64" in refused.text
    assert answers_as("kept", "short") == f"kept@{version}"
    assert server.add("kept", folders["twin-a"])["version"] == version + 1


def test_ten_parallel_adds_of_one_name(server, folders, answers_as):
    same = concurrently(server.add, [("same", folders["qv"])] * 10)
    assert {reply["version"] for reply in same} == {1}

    names = ["short", "twin-a", "twin-b", "qv", "wide"] * 2
    replies = concurrently(server.add, [("raced", folders[name]) for name in names])
    by_version = {reply["version"]: name for reply, name in zip(replies, names, strict=True)}
    assert sorted(by_version) == list(range(1, max(by_version) + 1))
    assert answers_as("raced", by_version[max(by_version)]) == f"raced@{max(by_version)}"


def test_a_remove_frees_memory_after_n_requests_beams_and_dropped_streams(server, home, folders):
    server.add("p", folders["twin-a"])
    server.add("l", folders["wide"])
    server.complete("p+l", PROMPT, n=3, temperature=1)
    server.complete("p+l", PROMPT, n=2, use_beam_search=True)
    server.refusal("/v1/completions", 400, model="p+l", prompt=PROMPT, min_tokens=9, max_tokens=1)
    with ExitStack() as dropped:
        for _ in range(3):
            next(
                dropped.enter_context(
                    server.stream("l+p", PROMPT, n=2, max_tokens=390)
                ).iter_lines()
            )
    assert server.metric("adapter_server_loaded_adapters") >= 2

    for name in ("p", "l"):
        removal = {"name": name, "deleted": True, "dropped_versions": [1]}
        assert server.http.delete(f"/v1/adapters/{name}").json() == removal
    wait_until(lambda: server.metric("adapter_server_loaded_adapters") == 0 and not stored(home))
    reports = server.post("/collective_rpc", method="slot_reports")["results"][0]
    assert [report["digests"] for report in reports.values()] == [[]] * 6
    assert server.post("/collective_rpc", method="list_loras")["results"] == [[]]
    assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == ["base"]
