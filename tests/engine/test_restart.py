"""What a restart and a second replica find in the store."""

import pytest

from tests.support.parity import TOLERANCES, gap_to_peft, random_tokens
from tests.support.server import Server, run_cli, wait_until

pytestmark = pytest.mark.slow
PROMPT = random_tokens("restart", 20)


def versions(server):
    listed = server.http.get("/v1/adapters").json()["data"]
    return {adapter["name"]: adapter["version"] for adapter in listed}


def test_what_was_acknowledged_survives_a_kill_and_reaches_a_replica(llama_zoo, tmp_path):
    folders, env = llama_zoo.prompts | llama_zoo.loras, {"XDG_DATA_HOME": str(tmp_path)}
    base = [llama_zoo.model, "--served-model-name", "base", "--dtype", "float32"]

    def given(**sources):
        return ["--prompt-adapters", *(f"{name}={folders[s]}" for name, s in sources.items())]

    def assert_answers(server, **references):
        for model, reference in references.items():
            choice = server.complete(model, PROMPT)["choices"][0]
            assert gap_to_peft(llama_zoo, reference, PROMPT, choice) <= TOLERANCES["float32"]

    flags = given(same="short", edited="short", dropped="short")
    with Server([*base, *flags, "--enable-prefix-adapters"], env) as first:
        first.add("same", folders["twin-a"])
        first.add("live", folders["qv"])
        first.add("live", folders["wide"])
        first.post("/v1/adapters/live/rollback")
        first.add("long", folders["long"])
        first.add("prefix", folders["prefix"])
        first.http.put("/v1/adapters/pair", json={"compose": ["live", "prefix"]})
        first.http.delete("/v1/adapters/prefix").raise_for_status()
        first.add("removed", folders["twin-b"])
        first.http.delete("/v1/adapters/removed").raise_for_status()
        first.kill()

    (store,) = (tmp_path / "adapter-server").iterdir()
    flags = [*given(same="short", edited="p-tuned"), "--max-prompt-adapter-tokens", 50]
    with Server([*base, *flags], env) as second:
        assert versions(second) == {"same": 2, "edited": 2, "live": 1, "long": 1, "pair": 1}
        assert_answers(second, pair="qv+prefix")
        assert_answers(second, same="twin-a", edited="p-tuned", live="qv", **{"live@2": "wide"})
        remedy = "--max-prompt-adapter-tokens 100"
        assert remedy in second.refusal("/v1/completions", 400, model="long", prompt="a")
        assert remedy in second.show("long")["error"]
        assert remedy in second.log
        assert (
            second.http.get("/v1/adapters", headers={"Origin": "http://a.test"}).status_code == 403
        )

        assert f"--store {store} to share" in run_cli("serve", *base, env=env).stderr
        with Server([*base, "--store", store]) as replica:
            assert versions(replica) == versions(second)
            assert_answers(replica, long="long")
            assert replica.add("removed", folders["patterned"])["version"] == 2
            wait_until(lambda: "removed" in versions(second))
            assert_answers(second, removed="patterned")
