"""Gives Gemma 3n and the small Gemma 4 models their per-layer embeddings, which go by token ids.

vLLM's classes for text leave those out whenever they run from input embeddings, as every step here
does. Its multimodal classes keep them in a buffer, and so this module gives the others one too.
"""

from typing import Any

import torch

from adapter_commons.identity.adapter import Kind
from adapter_commons.worker.step import Step
from adapter_server.bridge.contract import worker as patches


class LayerEmbeddings:
    def __init__(self, model: Any, config: Any) -> None:
        """Make it before the model is compiled. `config` is the `VllmConfig`."""
        decoder = next(m for name, m in model.named_modules() if name.endswith("self_decoder"))
        text, dtype = config.model_config.hf_text_config, config.model_config.dtype
        tokens = config.scheduler_config.max_num_batched_tokens
        is_3n = hasattr(decoder, "get_per_layer_input_embeddings")
        self._look_up: Any = None
        if (rows := getattr(model, "per_layer_embeddings", None)) is None:
            shape = (tokens, text.num_hidden_layers, text.hidden_size_per_layer_input)
            rows = torch.zeros(shape, dtype=dtype, device=decoder.embed_tokens.weight.device)
            self._look_up = (
                decoder.get_per_layer_input_embeddings if is_3n else decoder.get_per_layer_inputs
            )

            @patches.FORWARD.around(model)
            def with_rows(forward: Any, *args: Any, **inputs: Any) -> Any:
                return forward(*args, **inputs, per_layer_inputs=rows[: len(inputs["positions"])])

        self._rows, self._gain = rows, 1 / float(decoder.per_layer_input_scale)
        # Transformers' Gemma 4 takes no soft prompt at all.
        self._gains = gains = rows.new_ones(len(rows), 1, 1) if is_3n else None
        if gains is not None:

            @patches.MIX_LAYER_INPUTS.around(decoder)
            def with_gains(mix: Any, embeds: torch.Tensor, own: torch.Tensor) -> Any:
                return mix(embeds, own) * gains[: embeds.shape[0]]

    def fill(self, step: Step) -> None:
        """Behind a soft prompt, PEFT hands Transformers no ids, and so no token has such a row.

        The model then leaves out the scale by which it averages that row with another, too.
        """
        if self._look_up:
            own = self._rows[: len(step.embeds)]
            own.copy_(self._look_up(step.ids[: len(own)]).view_as(own))
        if self._gains is not None:
            self._gains.fill_(1)
            for _, segment in step.of(Kind.SOFT_PROMPT):
                rows = slice(segment.rows.start, segment.rows.stop)
                self._rows[rows], self._gains[rows] = 0, self._gain
