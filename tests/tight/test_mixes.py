"""Mixes on two slots, of which they may take one."""

import pytest

from tests.support.mixes import with_pefts_sums
from tests.support.parity import TOLERANCES, concurrently, gap_to_peft, random_tokens

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_sweep_takes_no_other_adapters_slot(server, store):
    server.complete("1*qv", [5, 6])
    server.complete("wide", [5, 6])
    concurrently(lambda at: server.complete(f"{at / 20}*qv", [5, 6]), [[at] for at in range(20)])
    assert server.show("wide")["residency"] == "device"
    assert not [*(store / "scratch").glob("*-*")]


def test_mixes_take_turns_and_are_preempted(server, llama_zoo, tmp_path):
    sums = {"one": {"wide": 0.7, "qv": 0.3}, "two": {"ends": -0.5, "qv": 1}}
    zoo = with_pefts_sums(llama_zoo, tmp_path, sums)
    references = {"0.7*wide+0.3*qv": "one", "-0.5*ends+qv+prefix": "two+prefix", "wide": "wide"}
    cases = [(model, random_tokens(at, 40)) for at, model in enumerate([*references] * 5)]
    replies = concurrently(lambda *case: server.complete(*case, max_tokens=100), cases)
    for (model, prompt), reply in zip(cases, replies, strict=True):
        gap = gap_to_peft(zoo, references[model], prompt, reply["choices"][0])
        assert gap <= TOLERANCES["float32"]
