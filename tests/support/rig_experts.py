"""Lets vLLM's Triton kernels for experts run on a rig. Torch stands in for their CUDA helpers."""

import torch
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.platforms import current_platform


def install():
    ops.moe_align_block_size, ops.moe_lora_align_block_size = _align, _align_by_lora
    ops.moe_sum = lambda parts, total, *_: torch.sum(parts, dim=1, out=total)
    torch.ops._C.swigluoai_and_mul = _swiglu_oai
    TritonExperts._supports_current_device = staticmethod(lambda: True)
    torch.accelerator.current_device_index = lambda: 0
    platform = type(current_platform)
    platform.num_compute_units = classmethod(lambda *_: 1)
    platform.is_integrated_gpu = classmethod(lambda *_: False)


def _swiglu_oai(output, both, alpha=1.702, limit=7.0):
    """The activation of gpt-oss."""
    gate, up = both[..., ::2].clamp(max=limit), both[..., 1::2].clamp(-limit, limit)
    output.copy_((up + 1) * gate * torch.sigmoid(alpha * gate))


def _align(chosen, experts, block, sorted_ids, expert_ids, total, *_):
    """Lists the places of each expert in `chosen`, padded to whole blocks."""
    sorted_ids.fill_(chosen.numel())
    expert_ids.fill_(-1)
    at = 0
    for expert in range(experts):
        places = (chosen.flatten() == expert).nonzero()[:, 0]
        blocks = -(-len(places) // block)
        sorted_ids[at * block : at * block + len(places)] = places
        expert_ids[at : at + blocks] = expert
        at += blocks
    total.fill_(at * block)


def _align_by_lora(chosen, slots, experts, block, count, _, __, *outputs):
    sorted_ids, expert_ids, totals, is_enabled = outputs[:4]
    for slot in range(count):
        is_own = (slots[: len(chosen), None] == slot) & bool(is_enabled[slot])
        own = (each.view(count, -1)[slot] for each in (sorted_ids, expert_ids, totals))
        _align(chosen.where(is_own, -1), experts, block, *own)
