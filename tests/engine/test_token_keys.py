"""Adapters beside a KV connector whose keys have a prompt's token ids and nothing else."""

import math

import pytest
from safetensors.torch import load_file, save_file

from tests.support.activated import cached_tokens
from tests.support.connector import own_connector
from tests.support.parity import TOLERANCES, gap_to_peft, random_tokens
from tests.support.rigs import VERSIONS, rig_environment
from tests.support.server import ONE_PROCESS, SMALL_CACHE, Server, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.wide]


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    return tmp_path_factory.mktemp("blocks")


@pytest.fixture(scope="module", params=[None, VERSIONS[-1]])
def server(llama_zoo, blocks, request):
    """On the installed vLLM, and on the rig of the newest."""
    env = ONE_PROCESS | (rig_environment(request.param) if request.param else {})
    flags = [*llama_zoo.flags(), *SMALL_CACHE, "--dtype", "float32", "--no-enable-prefix-caching"]
    flags += own_connector("FileConnector", "tokens", shared_storage_path=str(blocks))
    with Server([*flags, "--enable-prompt-tokens-details", "--enforce-eager"], env) as server:
        yield server


def test_each_adapter_reuses_its_own_blocks_and_no_others(server, llama_zoo):
    prompt, models = random_tokens("files", 70), ("base", "wide", "qv", "table", "twin-a", "twin-b")

    def reused(model):
        reply = server.complete(model, prompt)
        assert gap_to_peft(llama_zoo, model, prompt, reply["choices"][0]) <= TOLERANCES["float32"]
        return cached_tokens(reply)

    assert list(map(reused, models)) == [0] * 6
    assert list(map(reused, models)) == [64] * 4 + [56] * 2


@pytest.mark.parametrize("model", ["wide", "twin-a"])
def test_a_second_run_does_not_read_the_spoilt_blocks_again(server, llama_zoo, blocks, model):
    prompt, before = random_tokens("spoilt", 40), set(blocks.glob("*/*"))
    server.complete(model, prompt)
    for file in set(blocks.glob("*/*")) - before:
        save_file({name: values * math.nan for name, values in load_file(file).items()}, file)
    second_runs = server.metric("vllm:num_preemptions_total")
    choice = server.complete(model, prompt)["choices"][0]
    assert gap_to_peft(llama_zoo, model, prompt, choice) <= TOLERANCES["float32"]
    wait_until(lambda: server.metric("vllm:num_preemptions_total") == second_runs + 1)
