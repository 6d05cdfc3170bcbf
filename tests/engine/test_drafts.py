"""Every kind of adapter beside each way of drafting tokens."""

import pytest
from vllm.platforms import current_platform

from tests.support.drafts import METHODS, Drafted
from tests.support.parity import random_tokens
from tests.support.rigs import VERSIONS, rig_environment
from tests.support.server import ONE_PROCESS, Server, run_cli, wait_until
from tests.support.zoo import TIGHT_FLAGS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not current_platform.is_cpu(), reason="needs vLLM's CPU build"),
]
FLOAT32 = [*TIGHT_FLAGS, "--dtype", "float32"]
_ON_A_CPU = [method for method in METHODS if method != "ngram_gpu"]
_IN_CI = ("draft_model", "eagle3", "mtp")


def assert_shares_are_reported(server):
    """The draft is the base model itself, so it is right for an adapter as far as that is weak."""
    for name, weights in {"weak": {"qv": 0.0001}, "strong": {"wide": 1}}.items():
        server.http.put(f"/v1/adapters/{name}", json={"merge": weights}).raise_for_status()
        assert server.show(name)["use"]["accepted_draft_share"] is None
        reply = server.complete(name, random_tokens(name, 9), max_tokens=41)
        assert not reply.get("metrics")
    wait_until(lambda: server.show("strong")["use"]["accepted_draft_share"] is not None)
    assert server.show("weak")["use"]["accepted_draft_share"] == 1
    assert server.show("strong")["use"]["accepted_draft_share"] < 0.5
    for counter in ("draft_tokens", "accepted_draft_tokens"):
        assert server.metric(f'adapter_server_{counter}_total{{adapter="weak"}}') == 30
    assert "accepted drafts: 100%" in run_cli("show", "weak", "--url", server.url).stdout


@pytest.mark.parametrize(
    "method", [m if m in _IN_CI else pytest.param(m, marks=pytest.mark.wide) for m in _ON_A_CPU]
)
def test_on_a_cpu(method, tmp_path):
    drafted = Drafted(method, tmp_path)
    with Server([*drafted.flags, *FLOAT32], ONE_PROCESS) as server:
        drafted.assert_served(server)
        if method == "draft_model":
            assert_shares_are_reported(server)


@pytest.mark.wide
@pytest.mark.parametrize("method", [method for method in METHODS if method != "medusa"])
def test_on_the_rig(method, tmp_path):
    """The V2 runner has no Medusa."""
    drafted = Drafted(method, tmp_path)
    flags = [*drafted.flags, *FLOAT32, "--worker-cls", "tests.support.workers.RigWorker"]
    env = rig_environment(VERSIONS[-1]) | ONE_PROCESS | {"MAPPINGS": str(tmp_path / "mappings")}
    with Server(flags, env) as server:
        drafted.assert_served(server, brief=True)
