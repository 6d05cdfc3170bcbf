"""Runs a Llama-like decoder in one native call for each layer, with vLLM's attention in between.

Python's dispatch of a layer's many small operations takes longer than a single token's arithmetic.
"""

from typing import Any

import torch
from vllm.forward_context import get_forward_context

from adapter_commons.worker.step import Step
from adapter_server.bridge.contract import worker as patches
from adapter_server.bridge.worker.cpu.decoder_stages import DecoderStages, has_stages
from adapter_server.bridge.worker.cpu.stages import Program
from adapter_server.bridge.worker.lora.slots import LoraSlots
from prompt_adapter.soft.computed import ComputedRows, Reuse

_SOFT_PROMPT_BYTES = 2**28


def direct_pass(model: Any, config: Any, loras: LoraSlots | None) -> "DirectPass | None":
    """Takes the decoder over, if it can. `config` is the `VllmConfig`."""
    speculation, dtype = config.speculative_config, config.model_config.dtype
    is_possible = (
        patches.DECODE.applies
        and config.parallel_config.world_size == 1
        and not config.compilation_config.mode
        and (speculation is None or speculation.method == "ngram")
        and (loras is None or (loras.kernel and config.lora_config.lora_dtype == dtype))
        and has_stages(model)
    )
    return DirectPass(model.model, config, loras) if is_possible else None


class DirectPass:
    def __init__(self, decoder: Any, config: Any, loras: LoraSlots | None) -> None:
        # The one that is about to run.
        self.step: Step | None = None
        # A row has each layer's keys and values, and then the decoder's output.
        self.soft_rows = ComputedRows(_SOFT_PROMPT_BYTES)
        self._loras, dtype, layers = loras, config.model_config.dtype, list(decoder.layers)
        self._attentions = [layer.self_attn.attn for layer in layers]
        self._positions = min(len(layer.self_attn.rotary_emb.cos_sin_cache) for layer in layers)
        self._stages = stages = DecoderStages(layers[0], config, loras)
        before = [[*stages.entry()], *([*stages.after_attention(layer)] for layer in layers)]
        after = [*([*stages.to_attention(layer)] for layer in layers), [*stages.end(decoder.norm)]]
        self._programs = [Program(a + b, dtype) for a, b in zip(before, after, strict=True)]
        patches.DECODE.around(decoder)(self._forward)

    def _forward(
        self, usual: Any, ids: Any, positions: Any, passed: Any, inputs_embeds: Any, **more: Any
    ) -> Any:
        step, self.step, loras = self.step, None, self._loras
        # Activations are read through the modules, and vectors are applied in them.
        needs_modules = get_forward_context().attn_metadata is None or (loras and loras.is_scaling)
        if step is None or needs_modules or inputs_embeds is None or more:
            return usual(ids, positions, passed, inputs_embeds, **more)
        assert positions.shape == inputs_embeds.shape[:1] and positions.dtype == torch.int64
        assert positions.min() >= 0 and positions.max() < self._positions
        reuse = self.soft_rows.look_up(step)
        if reuse.known or reuse.wanted:
            return self._run_reusing(inputs_embeds, positions, reuse)
        return self._run(inputs_embeds, positions.contiguous())

    def _run(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        stages, rows = self._stages, len(x)
        tokens = self._loras.kernel.planned(rows) if self._loras else None
        heads = torch.split(stages.heads[:rows], stages.widths, dim=1)
        for program, attention in zip(self._programs, self._attentions, strict=False):
            program.run(x, positions, tokens)
            x = attention(*heads)
        self._programs[-1].run(x, positions, tokens)
        return stages.output[:rows].clone()

    def _run_reusing(self, x: torch.Tensor, positions: torch.Tensor, reuse: Reuse) -> torch.Tensor:
        """Only attention sees the known rows, to put their keys and values into the cache."""
        stages, rows, queries = self._stages, len(x), self._stages.widths[0]
        known, wanted = (torch.tensor(at, dtype=torch.int64) for at in (reuse.known, reuse.wanted))
        live = torch.ones(rows, dtype=torch.bool).index_fill_(0, known, 0).nonzero().flatten()
        heads, output = x.new_zeros(rows, sum(stages.widths)), torch.empty_like(x)
        widths = [sum(stages.widths[1:])] * len(self._attentions) + [x.shape[1]]
        given = iter(
            torch.split(torch.cat([x.new_empty(0, sum(widths)), *reuse.values]), widths, 1)
        )
        tokens = self._loras.kernel.planned(rows, live.numpy()) if self._loras else None
        x, positions, found = x.index_select(0, live), positions.index_select(0, live), []

        def fill(whole: torch.Tensor, computed: torch.Tensor, first_column: int) -> None:
            whole.index_copy_(0, live, computed[: len(live)])
            kept = whole[:, first_column:].index_copy_(0, known, next(given))
            found.append(kept.index_select(0, wanted))

        for program, attention in zip(self._programs, self._attentions, strict=False):
            program.run(x, positions, tokens)
            fill(heads, stages.heads, queries)
            x = attention(*torch.split(heads, stages.widths, dim=1)).index_select(0, live)
        self._programs[-1].run(x, positions, tokens)
        fill(output, stages.output, 0)
        if reuse.wanted:
            self.soft_rows.keep(reuse, torch.cat(found, dim=1))
        return output
