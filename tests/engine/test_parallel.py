"""Two ranks on one machine. Adapters are added while the server runs."""

import pytest
from vllm.platforms import current_platform

from tests.support.activated import assert_activation
from tests.support.parity import assert_core_cases, assert_parity, every_model
from tests.support.pooled import assert_vectors
from tests.support.scoring import assert_scoring
from tests.support.server import ASSUMED_PROOF, Server, wait_until
from tests.support.tensors import assert_activations, assert_rows_in
from tests.support.zoo import TIGHT_FLAGS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not current_platform.is_cpu(), reason="needs vLLM's CPU build"),
]


@pytest.mark.parametrize("kind", ["tensor", pytest.param("data", marks=pytest.mark.wide)])
def test_adapters_reach_and_leave_every_rank(llama_zoo, tmp_path, kind):
    flags = [llama_zoo.model, "--served-model-name", "base", "--dtype", "float32", *TIGHT_FLAGS]
    flags += [
        "--enable-prefix-adapters",
        "--max-embedding-adapters",
        2,
        f"--{kind}-parallel-size",
        2,
    ]
    flags += ["--worker-cls", "tests.support.workers.ReportingWorker"]
    folders = llama_zoo.prompts | llama_zoo.loras

    def held():
        return [set(report.read_text().split()) for report in tmp_path.iterdir()]

    env = {"VLLM_CPU_OMP_THREADS_BIND": "0|1", "RANK_REPORTS": str(tmp_path), **ASSUMED_PROOF}
    with Server(flags, env) as server:
        for name, folder in folders.items():
            server.add(name, folder)
        # After an error on some ranks, later replies must still belong to their calls.
        for length in (101, 13):
            body = {"prompt": [5] * length, "layers": [1]}
            failed = server.http.post("/v1/activations", json=body)
            assert (failed.status_code, "fewer tokens" in failed.text) == (503, True)
        server.add("cursed", llama_zoo.save_prompt("cursed", 7))
        assert "could not load" in server.refusal(
            "/v1/completions", 503, model="cursed", prompt="a"
        )
        server.http.delete("/v1/adapters/cursed")

        assert_activations(server, llama_zoo, ["wide+prefix", "table"])
        assert_core_cases(server, llama_zoo)
        assert_vectors(server, llama_zoo)
        assert_rows_in(server, llama_zoo, ["ends", "table", "short"])
        for rank in range(2) if kind == "data" else ():
            server.http.headers["X-data-parallel-rank"] = str(rank)
            counter = f'vllm:generation_tokens_total{{engine="{rank}",model_name="base"}}'
            wanted = server.metric(counter) + 6 * len(every_model(llama_zoo))
            assert_parity(server, llama_zoo, every_model(llama_zoo), seed=f"rank {rank}")
            wait_until(lambda: server.metric(counter) >= wanted)  # noqa: B023

        wait_until(lambda: len(server.stored()) == len(folders) + 1)
        stored = server.stored()
        assert [rank & stored for rank in held()] == [stored, stored]
        for name in folders:
            server.http.delete(f"/v1/adapters/{name}").raise_for_status()
        wait_until(lambda: [rank & stored for rank in held()] == [set(), set()])
        # With two engines, each has a cache of its own.
        if kind != "data":
            assert_activation(server, llama_zoo)
            server.add("ends", folders["ends"])
            assert_scoring(server, llama_zoo, ["ends", "base"])
