"""The recurrence of the first Mamba, for which vLLM's CPU build has no kernel."""

from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import silu, softplus

from adapter_server.bridge.contract import cpu as patches


def supply_selective_scan(mixer: Any) -> None:
    """Call it for each `MambaMixer`, once its weights are loaded."""
    from vllm.model_executor.layers.mamba import mamba_mixer

    patches.SCAN_PROMPTS.set(mamba_mixer, _scan_prompts)
    patches.SCAN_TOKEN.set(mamba_mixer, _scan_token)
    # vLLM has packed it for a kernel that this layer does not call.
    convolution = getattr(mixer.conv1d, "base_layer", mixer.conv1d)
    if (plain := getattr(convolution, "_cpu_unpacked_conv_weight", None)) is not None:
        convolution.weight.data = plain[:, None]


def _scan_prompts(
    x: Any,
    states: Any,
    step: Any,
    a: Any,
    b: Any,
    c: Any,
    d: Any,
    gate: Any,
    bias: Any,
    **batch: Any,
) -> Any:
    """Tokens are the last dimension here, and each request's lie side by side."""
    dtype = x.dtype
    x, step, b, c, gate = (each.T.float() for each in (x, step, b, c, gate))
    step, y = softplus(step if bias is None else step + bias), torch.empty_like(x)
    spans = pairwise(batch["query_start_loc"].tolist())
    places, resumes = batch["cache_indices"].tolist(), batch["has_initial_state"].tolist()
    for span, place, is_resumed in zip(spans, places, resumes, strict=True):
        state = states[place].float() if is_resumed else torch.zeros_like(a, dtype=torch.float32)
        for at in range(*span):
            state, y[at] = _advance(state, x[at], step[at], a, b[at], c[at])
        states[place] = state
    return ((y + x * d) * silu(gate)).T.to(dtype)


def _scan_token(
    states: Any, x: Any, step: Any, a: Any, b: Any, c: Any, d: Any, bias: Any, **batch: Any
) -> None:
    """One token of each request. The result goes into `out`."""
    places, x = batch["state_batch_indices"].flatten().long(), x.float()
    step = softplus(step.float() if bias is None else step + bias)
    state, y = _advance(states[places].float(), x, step, a, b.float(), c.float())
    states[places] = state.to(states.dtype)
    batch["out"].copy_((y + x * d) * silu(batch["z"].float()))


def _advance(state: Any, x: Any, step: Any, a: Any, b: Any, c: Any) -> tuple[Any, Any]:
    """`state = exp(step a) state + step x b`, and `y = state c`. state: `[..., channels, size]`."""
    state = torch.exp(step[..., None] * a) * state + (step * x)[..., None] * b[..., None, :]
    return state, (state * c[..., None, :]).sum(-1)
