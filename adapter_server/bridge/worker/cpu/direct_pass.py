"""Runs a Llama-like decoder in one native call, or in one for each layer around vLLM's attention.

Python's dispatch of a layer's many small operations takes longer than a single token's arithmetic.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.forward_context import get_forward_context

from adapter_commons.worker.step import Step
from adapter_server.bridge.contract import worker as patches
from adapter_server.bridge.worker.cpu.attention import OwnAttention
from adapter_server.bridge.worker.cpu.decoder_stages import DecoderStages, has_stages
from adapter_server.bridge.worker.cpu.stages import Program, address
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
        self._attention = OwnAttention(self._attentions, dtype)
        self._positions = min(len(layer.self_attn.rotary_emb.cos_sin_cache) for layer in layers)
        self._stages = stages = DecoderStages(layers[0], config, loras)
        self._whole = Program([*stages.whole(decoder, self._attention.step)], dtype)
        self._pieces = [Program(piece, dtype) for piece in stages.around_attention(decoder)]
        # Another KV connector than ours may act between the layers.
        connector = getattr(config.kv_transfer_config, "kv_connector", None)
        self._must_pause = connector not in (None, "PrefixConnector")
        for attention in self._attentions:
            patches.CALL_DIRECTLY.set(attention, value=True)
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
        assert positions.numpy().min() >= 0 and positions.numpy().max() < self._positions
        if self._must_pause or not self._attention.fits(len(positions)):
            return self._run_in_pieces(inputs_embeds, positions.contiguous())
        reuse = self.soft_rows.look_up(step)
        if reuse.known or reuse.wanted:
            return self._run_reusing(inputs_embeds, positions, reuse)
        places = np.zeros((len(positions), 2), np.int64)
        places[:, 0] = np.arange(len(places))
        return self._run(inputs_embeds, positions.contiguous(), places).clone()

    def _run_in_pieces(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        stages, rows = self._stages, len(x)
        plan = self._loras.kernel.planned(rows) if self._loras else None
        heads = torch.split(stages.heads[:rows], stages.widths, dim=1)
        for program, attention in zip(self._pieces, self._attentions, strict=False):
            program.run(x, positions, plan)
            x = attention(*heads)
        self._pieces[-1].run(x, positions, plan)
        return stages.output[:rows].clone()

    def _run(
        self, x: torch.Tensor, positions: torch.Tensor, places: NDArray[np.int64]
    ) -> torch.Tensor:
        """x has the tokens that `places` gives a row."""
        live = np.flatnonzero(places[:, 0] >= 0) if len(x) < len(places) else None
        plan = self._loras.kernel.planned(len(places), live) if self._loras else None
        self._attention.prepare(places)
        self._whole.run(x, positions, plan)
        return self._stages.output[: len(x)]

    def _run_reusing(self, x: torch.Tensor, positions: torch.Tensor, reuse: Reuse) -> torch.Tensor:
        """Of the known rows, only the keys and values are put into the cache."""
        width, places = x.shape[1], np.zeros((len(x), 2), np.int64)
        columns = len(self._attentions) * sum(self._stages.widths[1:]) + width
        found, output = x.new_empty(len(reuse.wanted), columns), torch.empty_like(x)
        places[reuse.known, 0] = -1
        live = np.flatnonzero(places[:, 0] == 0)
        places[live, 0] = np.arange(len(live))
        places[reuse.known + reuse.wanted, 1] = np.concatenate(
            [_row_addresses(values, columns) for values in (*reuse.values, found)]
        )
        output[live] = self._run(x[live], positions[live], places)
        if reuse.known:
            output[reuse.known] = torch.cat([values[:, -width:] for values in reuse.values])
        if reuse.wanted:
            found[:, -width:] = output[reuse.wanted]
            self.soft_rows.keep(reuse, found)
        return output


def _row_addresses(rows: torch.Tensor, columns: int) -> NDArray[np.int64]:
    assert rows.shape[1] == columns
    return address(rows) + np.arange(len(rows), dtype=np.int64) * columns * rows.itemsize
