"""A Llama-like decoder's layers as stages of the compiled loops."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from adapter_cpu.decoder.stages import Stage, attending, product
from adapter_cpu.native.primitives import row_dtype
from adapter_cpu.native.records import Op
from adapter_cpu.native.tiles import PANEL
from adapter_server.bridge.contract.cpu import DIRECT_MODULES
from adapter_server.bridge.worker.cpu.norm import FusedRMSNorm
from adapter_server.bridge.worker.cpu.packing import is_packed
from adapter_server.bridge.worker.lora.loaded import LoadedLoras


def why_no_stages(model: Any) -> str | None:
    """The stages repeat the `forward` methods of a few of vLLM's modules, whoever inherits them."""
    if not (_is_repeated(model) and _is_repeated(model.model)):
        return f"it does not know the layers of vLLM's {type(model).__name__}"
    return next(filter(None, map(_why_not_plain, model.model.layers)), None)


def _is_repeated(module: Any) -> bool:
    return type(module).forward.__module__ in DIRECT_MODULES


def _why_not_plain(layer: Any) -> str | None:
    if not (_is_repeated(layer) and _is_repeated(layer.self_attn) and _is_repeated(layer.mlp)):
        return f"it does not know the layers of vLLM's {type(layer).__name__}"
    attention, mlp, rotary = layer.self_attn, layer.mlp, layer.self_attn.rotary_emb
    norms = (each for name, each in layer.named_modules() if name.endswith("norm"))
    is_usual = all(type(norm) is FusedRMSNorm and norm.is_plain for norm in norms)
    if not (is_usual and type(mlp.act_fn) is SiluAndMul and attention.attn.attn_type == "decoder"):
        return "it lacks this model's kind of norm, activation or attention"
    linears = [*map(_base, (attention.qkv_proj, attention.o_proj, mlp.gate_up_proj, mlp.down_proj))]
    if not all(map(is_packed, linears)):
        return "it takes no quantised layers"
    if any(width % PANEL for linear in linears for width in linear.output_partition_sizes):
        return f"a layer's width is no multiple of {PANEL}"
    is_usual = getattr(type(rotary), "forward_native", None) is RotaryEmbedding.forward_native
    if not (is_usual and rotary.is_neox_style and rotary.rotary_dim == rotary.head_size):
        return "it lacks this model's kind of rotary embedding"
    return None


def _base(linear: Any) -> Any:
    return getattr(linear, "base_layer", linear)


class DecoderStages:
    """All layers share the buffers. vLLM's attention and the caller get the model's dtype."""

    def __init__(self, layer: Any, config: Any, loras: LoadedLoras | None) -> None:
        self._loras, self._dtype, attention = loras, config.model_config.dtype, layer.self_attn
        empty = partial(torch.empty, config.scheduler_config.max_num_batched_tokens)
        wide, narrow = partial(empty, dtype=torch.float32), partial(empty, dtype=self._dtype)
        down = _base(layer.mlp.down_proj)
        inner, width = down.input_size, down.output_size
        self.widths = [attention.q_size, attention.kv_size, attention.kv_size]
        self.heads, self.output = narrow(sum(self.widths)), narrow(width)
        self._attended, self._residual = narrow(attention.q_size), wide(width)
        self._qkv = wide(sum(self.widths))
        operand = partial(empty, dtype=row_dtype(self._dtype))
        self._normed, self._mixed, self._gated = map(operand, (width, attention.q_size, inner))

    def trunk(self, decoder: Any, step: torch.Tensor) -> Iterator[Stage]:
        """From the embeddings through the last layer's attention. `step` is `OwnAttention`'s."""
        yield Stage(Op.WIDEN, self.output, self._residual)
        for number, layer in enumerate(decoder.layers):
            if number:
                yield from self._after_attention(decoder.layers[number - 1])
            yield from self._to_attention(layer)
            yield from attending(self._qkv, self._mixed, step, number)

    def tip(self, decoder: Any) -> Iterator[Stage]:
        """From there to `output`. No later token depends on these."""
        yield from self._after_attention(decoder.layers[-1])
        yield self._norm(decoder.norm, self._residual, self.output)

    def keep_only(self, rows: NDArray[np.int64]) -> torch.Tensor:
        """Moves these rows of the trunk's results to the top, and returns the tip's input."""
        for results in (self._residual, self._mixed):
            results[: len(rows)] = results[rows]
        return self._mixed[: len(rows)]

    def around_attention(self, decoder: Any) -> Iterator[list[Stage]]:
        """The same in pieces. One ends in `heads`, and the next takes attention's output."""
        piece = [Stage(Op.WIDEN, self.output, self._residual)]
        for layer in decoder.layers:
            yield [*piece, *self._to_attention(layer), Stage(Op.COPY, self._qkv, self.heads)]
            piece = [Stage(Op.WIDEN, self._attended, self._mixed), *self._after_attention(layer)]
        yield [*piece, self._norm(decoder.norm, self._residual, self.output)]

    def _to_attention(self, layer: Any) -> Iterator[Stage]:
        attention, qkv = layer.self_attn, self._qkv
        queries, keys = attention.num_heads, attention.num_heads + attention.num_kv_heads
        yield self._norm(layer.input_layernorm, self._residual, self._normed)
        yield from self._linear(Op.PRODUCT, attention.qkv_proj, self._normed, qkv)
        if getattr(attention, "q_norm", None):
            yield self._norm(attention.q_norm, qkv, qkv, range(queries))
            yield self._norm(attention.k_norm, qkv, qkv, range(queries, keys))
        angles = attention.rotary_emb.cos_sin_cache.to(self._dtype)
        yield Stage(Op.ROTATE, qkv, qkv, angles, parts=range(keys), head=attention.head_dim)

    def _after_attention(self, layer: Any) -> Iterator[Stage]:
        yield from self._linear(Op.ADD_PRODUCT, layer.self_attn.o_proj, self._mixed, self._residual)
        yield self._norm(layer.post_attention_layernorm, self._residual, self._normed)
        yield from self._linear(Op.GATED_PRODUCT, layer.mlp.gate_up_proj, self._normed, self._gated)
        yield from self._linear(Op.ADD_PRODUCT, layer.mlp.down_proj, self._gated, self._residual)

    def _norm(self, norm: Any, x: torch.Tensor, y: torch.Tensor, heads: range = range(1)) -> Stage:
        weight, epsilon = norm.weight.data.to(self._dtype), norm.variance_epsilon
        return Stage(Op.NORM, x, y, weight, parts=heads, head=len(weight), epsilon=epsilon)

    def _linear(self, op: Op, linear: Any, x: torch.Tensor, y: torch.Tensor) -> list[Stage]:
        base, loras = _base(linear), self._loras
        parts = loras.wrapper.parts_of(linear) if loras and linear is not base else range(0)
        return product(op, x, y, base.panels, base.bias, parts)
