"""Adapters on quantised base models, against PEFT on the values that the weights stand for."""

from contextlib import contextmanager

import pytest
import torch
from vllm.platforms import current_platform

from tests.support.parity import assert_core_cases, concurrently, every_model, random_tokens
from tests.support.quantised import quantise
from tests.support.server import ONE_PROCESS, Server, run_cli
from tests.support.zoo import TIGHT_FLAGS, standard_zoo

pytestmark = pytest.mark.slow


def wide(*names):
    return [pytest.param(name, marks=pytest.mark.wide) for name in names]


@contextmanager
def served(packed, plain, folder):
    zoo = standard_zoo(plain, folder)
    with Server(
        [packed, *zoo.flags()[1:], *TIGHT_FLAGS, "--dtype", "float16"], ONE_PROCESS
    ) as server:
        assert server.http.get("/v1/models").json()["data"][0]["quantization"]
        yield server, zoo


@pytest.mark.parametrize("name", ["w4a16", *wide("gptq", "awq")])
def test_quantised_weights_are_served_where_vllm_has_a_kernel(tiny_llama, tmp_path, name):
    packed, plain = quantise(tiny_llama, tmp_path, name)
    current_platform.import_kernels()
    if current_platform.is_cpu() and not hasattr(torch.ops._C, "cpu_gemm_wna16"):
        said = run_cli("serve", packed, "--dtype", "float16", "--port", 0).stderr
        assert "only with AVX-512" in said and "Traceback" not in said
        return
    with served(packed, plain, tmp_path) as (server, zoo):
        assert_core_cases(server, zoo, "float16")


@pytest.mark.parametrize("name", wide("w8a8", "fp8"))
def test_quantised_weights_and_activations(tiny_llama, tmp_path, name):
    """Rounding each layer's input takes the base model itself away from Transformers."""
    prompt = random_tokens(0, 200)

    def mean_gaps(model):
        choice = server.complete(model, prompt, echo=True, max_tokens=1)["choices"][0]
        scores = torch.tensor(choice["logprobs"]["token_logprobs"][1:-1])
        expected = (zoo.logprobs(name, prompt)[range(199), prompt[1:]] for name in (model, "base"))
        return [float((scores - each).abs().mean()) for each in expected]

    with served(*quantise(tiny_llama, tmp_path, name), tmp_path) as (server, zoo):
        models = [model for model in every_model(zoo) if model != "base"]
        (of_base, _), *gaps = concurrently(mean_gaps, [(model,) for model in ["base", *models]])
    print(f"largest mean gap: {max(gaps)[0]:.2g}; the base model's: {of_base:.2g}")
    for model, (to_peft, to_base) in zip(models, gaps, strict=True):
        assert to_peft <= min(1.5 * of_base, to_base / 2), model
