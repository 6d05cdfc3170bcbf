"""A Llama-like decoder's layers as stages of the compiled loops."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from adapter_server.bridge.worker.cpu.product_loops import PANEL
from adapter_server.bridge.worker.cpu.stage_loops import Op
from adapter_server.bridge.worker.cpu.stages import Stage, product
from adapter_server.bridge.worker.lora.slots import LoraSlots

# vLLM's classes whose layers are those below.
_MODELS = ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")


def has_stages(model: Any) -> bool:
    return type(model).__name__ in _MODELS and all(map(_is_plain, model.model.layers))


def _is_plain(layer: Any) -> bool:
    attention, mlp, rotary = layer.self_attn, layer.mlp, layer.self_attn.rotary_emb
    linears = map(_base, (attention.qkv_proj, attention.o_proj, mlp.gate_up_proj, mlp.down_proj))
    return (
        all(map(_is_packed, linears))
        and attention.attn.attn_type == "decoder"
        and getattr(type(rotary), "forward_native", None) is RotaryEmbedding.forward_native
        and rotary.is_neox_style
        and rotary.rotary_dim == rotary.head_size
    )


def _is_packed(linear: Any) -> bool:
    """Another method may do more than multiply, even by plain weights."""
    is_plain = type(linear.quant_method) is UnquantizedLinearMethod
    return is_plain and hasattr(linear, "panels") and linear.output_size % PANEL == 0


def _base(linear: Any) -> Any:
    return getattr(linear, "base_layer", linear)


class DecoderStages:
    """All layers share the buffers. Attention and the caller get the model's dtype."""

    def __init__(self, layer: Any, config: Any, loras: LoraSlots | None) -> None:
        self._loras, self._dtype, attention = loras, config.model_config.dtype, layer.self_attn
        empty = partial(torch.empty, config.scheduler_config.max_num_batched_tokens)
        wide, narrow = partial(empty, dtype=torch.float32), partial(empty, dtype=self._dtype)
        down = _base(layer.mlp.down_proj)
        inner, width = down.input_size, down.output_size
        self.widths = [attention.q_size, attention.kv_size, attention.kv_size]
        self.heads, self.output = narrow(sum(self.widths)), narrow(width)
        self._attended, self._mixed = narrow(attention.q_size), wide(attention.q_size)
        self._residual, self._normed, self._qkv = wide(width), wide(width), wide(sum(self.widths))
        self._gate_up, self._gated = wide(2 * inner), wide(inner)

    def entry(self) -> Iterator[Stage]:
        yield Stage(Op.WIDEN, self.output, self._residual)

    def to_attention(self, layer: Any) -> Iterator[Stage]:
        attention, qkv = layer.self_attn, self._qkv
        queries, keys = attention.num_heads, attention.num_heads + attention.num_kv_heads
        yield self._norm(layer.input_layernorm, self._residual, self._normed)
        yield from self._linear(Op.PRODUCT, attention.qkv_proj, self._normed, qkv)
        if getattr(attention, "q_norm", None):
            yield self._norm(attention.q_norm, qkv, qkv, range(queries))
            yield self._norm(attention.k_norm, qkv, qkv, range(queries, keys))
        angles = attention.rotary_emb.cos_sin_cache.to(self._dtype)
        yield Stage(Op.ROTATE, qkv, qkv, angles, parts=range(keys), head=attention.head_dim)
        yield Stage(Op.NARROW, qkv, self.heads)

    def after_attention(self, layer: Any) -> Iterator[Stage]:
        yield Stage(Op.WIDEN, self._attended, self._mixed)
        yield from self._linear(Op.ADD_PRODUCT, layer.self_attn.o_proj, self._mixed, self._residual)
        yield self._norm(layer.post_attention_layernorm, self._residual, self._normed)
        yield from self._linear(Op.PRODUCT, layer.mlp.gate_up_proj, self._normed, self._gate_up)
        yield Stage(Op.GATE, self._gate_up, self._gated)
        yield from self._linear(Op.ADD_PRODUCT, layer.mlp.down_proj, self._gated, self._residual)

    def end(self, norm: Any) -> Iterator[Stage]:
        yield self._norm(norm, self._residual, self._normed)
        yield Stage(Op.NARROW, self._normed, self.output)

    def _norm(self, norm: Any, x: torch.Tensor, y: torch.Tensor, heads: range = range(1)) -> Stage:
        weight, epsilon = norm.weight.data.to(self._dtype), norm.variance_epsilon
        return Stage(Op.NORM, x, y, weight, parts=heads, head=len(weight), epsilon=epsilon)

    def _linear(self, op: Op, linear: Any, x: torch.Tensor, y: torch.Tensor) -> Iterator[Stage]:
        yield product(op, x, y, _base(linear).panels, _base(linear).bias)
        if self._loras and linear is not _base(linear):
            yield Stage(Op.ADD_LORAS, x, y, parts=self._loras.kernel.parts_of(linear))
