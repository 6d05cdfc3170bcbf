"""A worker's view of a model that does not exist, for holders on their own."""

import torch

from adapter_commons.identity.base_model import CacheShape
from adapter_commons.worker.holder import Site
from adapter_commons.worker.step import Segment, Stamp


def site(device="cpu", cache_shape=(1, 2, 64), own_heads=slice(None)):
    """With 50 tokens of width 16."""
    shape = CacheShape(*cache_shape)
    return Site(torch.device(device), torch.float32, 50, 16, shape, own_heads, None, 1.0, True, {})


def segment(kind, digest, first_row, count, computed=0):
    return Segment({kind: Stamp(digest)}, range(first_row, first_row + count), computed)
