"""Where each request's tokens lie in an engine step."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True)
class BatchLayout:
    """Request `i` has `computed[i]` tokens cached and owns rows `starts[i] .. starts[i + 1]`."""

    request_ids: Sequence[str]
    computed: Sequence[int]
    starts: Sequence[int]


def host_copy(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A contiguous copy that `device` can read without blocking. Never write to it."""
    return torch.empty(tensor.shape, dtype=dtype, pin_memory=device.type == "cuda").copy_(tensor)


def device_indices(indices: Sequence[int], device: torch.device) -> torch.Tensor:
    """Does not wait for the device."""
    host = torch.tensor(indices, dtype=torch.int64, pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)
