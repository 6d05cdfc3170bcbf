"""Has vLLM's layers of Mamba 2 compute what those of Transformers do."""

import math
from functools import cache
from itertools import pairwise
from typing import Any

import torch

from adapter_server.bridge.contract import worker as patches


def match_mamba_2(mixer: Any, config: Any) -> None:
    """`mixer` is a `MambaMixer2` with its weights, and `config` is Transformers' text config."""
    if config.model_type in ("mamba2", "granitemoehybrid"):
        # In these models, Transformers normalises all channels together.
        patches.NORM_GROUPS.set(mixer.norm, 1)
    least, most = getattr(config, "time_step_limit", None) or (0, math.inf)
    if config.model_type in ("nemotron_h", "zamba2"):
        least, most = config.time_step_min, math.inf
    if least or most < math.inf:
        _limit_time_step(mixer, least, most)
    if mixer.dt_bias.is_cpu:
        _supply_states_of_chunks()


@cache
def _supply_states_of_chunks() -> None:
    """The prefix cache asks for the state after each chunk, and a CPU gives each prompt's last."""
    from vllm.model_executor.layers.mamba import mamba_mixer2

    @patches.SCAN_CHUNKS.around(mamba_mixer2)
    def scan_each_chunk(scan: Any, x: Any, dt: Any, A: Any, B: Any, C: Any, **batch: Any) -> Any:
        if not batch.get("return_intermediate_states"):
            return scan(x, dt, A, B, C, **batch)
        chunks = [slice(*ends) for ends in pairwise(batch["cu_chunk_seqlens"].tolist())]
        states: list[torch.Tensor] = []
        for prompt, last in enumerate(batch["last_chunk_indices"].tolist()):
            state = batch["initial_states"]
            state = None if state is None else state[prompt : prompt + 1]
            for rows in chunks[len(states) : last + 1]:
                ends = batch["cu_seqlens"].new_tensor([0, rows.stop - rows.start])
                one = {"cu_seqlens": ends, "initial_states": state, "out": batch["out"][rows]}
                states.append(state := scan(x[rows], dt[rows], A, B[rows], C[rows], **batch | one))
        return torch.cat(states)


def _limit_time_step(mixer: Any, *limits: float) -> None:
    """The step is `softplus(x + bias)`, where `x` is in the projection's last columns."""
    before_softplus = torch.tensor(limits, dtype=torch.float64).expm1().log().tolist()

    @patches.RUN_MAMBA_2.around(mixer)
    def run_limited(run: Any, projected_states: torch.Tensor, output: torch.Tensor) -> Any:
        steps = projected_states[..., -len(mixer.dt_bias) :]
        steps.clamp_(
            *((limit - mixer.dt_bias.float()).to(steps.dtype) for limit in before_softplus)
        )
        return run(projected_states, output)
