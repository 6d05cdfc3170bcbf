"""TRL's real AsyncGRPOTrainer, through the example."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.loads import PROMPT, is_right, listed
from tests.support.server import ROOT
from tests.support.services import RIGS
from tests.support.zoo import Zoo

pytestmark = pytest.mark.slow
DIFFERENCE = "sampling/sampling_logp_difference/max"


def test_it_trains_twice_against_one_server_and_its_logprobs_are_ours(server, tiny_llama, tmp_path):
    env = os.environ | {"PYTHONPATH": str(RIGS / "trl/site-packages"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-P", ROOT / "examples/train_with_rl.py", tiny_llama, tmp_path]
    for _ in range(2):
        subprocess.run([*command, "--url", server.url, "--steps", "6"], env=env, check=True)
        steps = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"]
        differences = [step[DIFFERENCE] for step in steps if DIFFERENCE in step]
        print(differences)
        assert len(differences) == 6 and differences[0] < 1e-3
        assert "trl-policy-v6" in listed(server)
    assert server.http.get("/is_paused").json() == {"is_paused": False}

    # Later samples are some steps old, so the last push is compared with what the trainer saved.
    last = max(name for name in listed(server) if name.startswith("trl-policy-v"))
    zoo = Zoo(tiny_llama, tmp_path)
    zoo.loras["trained"] = tmp_path
    reply = server.complete(last, PROMPT)
    assert is_right(zoo, "trained", reply) and not is_right(zoo, "base", reply)
