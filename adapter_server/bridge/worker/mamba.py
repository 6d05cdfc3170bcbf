"""Has vLLM's layers of Mamba 2 compute what those of Transformers do."""

import math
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
