"""Runs a Llama-like decoder in one native call, or in one for each layer around vLLM's attention.

Python's dispatch of a layer's many small operations takes longer than a single token's arithmetic.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.forward_context import get_forward_context

from adapter_commons.worker.step import Step
from adapter_cpu.decoder.stages import Program, address
from adapter_cpu.lora.kernel import Plan
from adapter_server.bridge.contract import cpu as patches
from adapter_server.bridge.messages import has_foreign_connector
from adapter_server.bridge.worker.cpu.attention import OwnAttention
from adapter_server.bridge.worker.cpu.decoder_stages import DecoderStages, why_no_stages
from adapter_server.bridge.worker.lora.loaded import LoadedLoras
from prompt_adapter.soft.computed import ComputedRows, Reuse

_SOFT_PROMPT_BYTES = 2**27
Rows = NDArray[np.int64]


def why_no_direct_pass(model: Any, config: Any, loras: LoadedLoras | None) -> str | None:
    """`config` is the `VllmConfig`."""
    speculation = config.speculative_config
    obstacles = {
        f"it knows vLLM's layers up to release {patches.LAST_DIRECT}": not patches.DECODE.applies,
        "it takes no tensor parallelism": config.parallel_config.world_size > 1,
        "the model is compiled; --enforce-eager turns that off": config.compilation_config.mode,
        "it takes no draft model": speculation and speculation.method != "ngram",
        "it needs the LoRA kernel": loras and not loras.wrapper,
        "--lora-dtype is not the model's dtype": loras
        and config.lora_config.lora_dtype != config.model_config.dtype,
    }
    return next(filter(obstacles.get, obstacles), None) or why_no_stages(model)


class DirectPass:
    def __init__(self, decoder: Any, config: Any, loras: LoadedLoras | None) -> None:
        """Takes over the decoder's `forward`."""
        # The step that is about to run, and the rows of its output that are read. None means all.
        self.step: Step | None = None
        self.read: Rows | None = None
        # A row has each layer's keys and values, and then the decoder's output.
        self.soft_rows = ComputedRows(_SOFT_PROMPT_BYTES)
        self._loras, dtype, layers = loras, config.model_config.dtype, list(decoder.layers)
        self.attentions = [layer.self_attn.attn for layer in layers]
        self.own_attention = OwnAttention(self.attentions, dtype)
        self.most_positions = min(len(layer.self_attn.rotary_emb.cos_sin_cache) for layer in layers)
        self._stages = stages = DecoderStages(layers[0], config, loras)
        trunk, tip = [*stages.trunk(decoder, self.own_attention.step)], [*stages.tip(decoder)]
        self._trunk, self._tip, self._whole = (Program(s, dtype) for s in (trunk, tip, trunk + tip))
        self._pieces = [Program(piece, dtype) for piece in stages.around_attention(decoder)]
        # Another KV connector than ours may act between the layers.
        self._must_pause = has_foreign_connector(config)
        for attention in self.attentions:
            patches.CALL_DIRECTLY.set(attention, value=True)
        patches.DECODE.around(decoder)(self._forward)

    def _forward(
        self, usual: Any, ids: Any, positions: Any, passed: Any, inputs_embeds: Any, **more: Any
    ) -> Any:
        step, self.step, read, loras = self.step, None, self.read, self._loras
        # Activations are read through the modules, and vectors are applied in them.
        needs_modules = get_forward_context().attn_metadata is None or (loras and loras.is_scaling)
        if step is None or needs_modules or inputs_embeds is None or more:
            return usual(ids, positions, passed, inputs_embeds, **more)
        assert positions.shape == inputs_embeds.shape[:1] and positions.dtype == torch.int64
        assert positions.numpy().min() >= 0 and positions.numpy().max() < self.most_positions
        # vLLM can share one query's keys among the threads.
        is_short = len(positions) * self.attentions[0].num_kv_heads < torch.get_num_threads()
        if self._must_pause or is_short or not self.own_attention.fits(len(positions)):
            return self.run_in_pieces(inputs_embeds, positions.contiguous())
        return self.run_at_once(inputs_embeds, positions, step, read)

    def run_at_once(
        self, x: torch.Tensor, positions: torch.Tensor, step: Step, read: Rows | None
    ) -> torch.Tensor:
        """With our own attention, which must fit the step."""
        reuse, rows = self.soft_rows.look_up(step), len(positions)
        if reuse.known or reuse.wanted or (read is not None and len(read) < rows):
            return self._run_sparingly(x, positions, reuse, read)
        places = np.zeros((rows, 2), np.int64)
        places[:, 0] = np.arange(rows)
        self.own_attention.prepare(places)
        self._whole.run(x, positions.contiguous(), self._plan(rows))
        return self._stages.output[:rows].clone()

    def run_in_pieces(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """With vLLM's attention."""
        stages, rows = self._stages, len(x)
        plan = self._plan(rows)
        heads = torch.split(stages.heads[:rows], stages.widths, dim=1)
        for program, attention in zip(self._pieces, self.attentions, strict=False):
            program.run(x, positions, plan)
            x = attention(*heads)
        self._pieces[-1].run(x, positions, plan)
        return stages.output[:rows].clone()

    def _run_sparingly(
        self, x: torch.Tensor, positions: torch.Tensor, reuse: Reuse, read: Rows | None
    ) -> torch.Tensor:
        """Known rows only put their keys and values into the cache. Unread ones come out as NaN."""
        (rows, width), stages = x.shape, self._stages
        columns = len(self.attentions) * sum(stages.widths[1:]) + width
        found, output = x.new_empty(len(reuse.wanted), columns), torch.full_like(x, torch.nan)
        places = np.zeros((rows, 2), np.int64)
        places[reuse.known, 0] = -1
        live = np.flatnonzero(places[:, 0] == 0)
        places[live, 0] = np.arange(len(live))
        places[reuse.known + reuse.wanted, 1] = np.concatenate(
            [_row_addresses(values, columns) for values in (*reuse.values, found)]
        )
        self.own_attention.prepare(places)
        self._trunk.run(x[live], positions[live], self._plan(rows, live))
        needed = live if read is None else live[np.isin(live, [*read, *reuse.wanted])]
        self._tip.run(
            stages.keep_only(places[needed, 0]), positions[needed], self._plan(rows, needed)
        )
        output[needed] = stages.output[: len(needed)]
        if reuse.known:
            output[reuse.known] = torch.cat([values[:, -width:] for values in reuse.values])
        if reuse.wanted:
            found[:, -width:] = output[reuse.wanted]
            self.soft_rows.keep(reuse, found)
        return output

    def _plan(self, rows: int, only: Rows | None = None) -> Plan | None:
        return self._loras.wrapper.kernel.planned(rows, only) if self._loras else None


def _row_addresses(rows: torch.Tensor, columns: int) -> NDArray[np.int64]:
    assert rows.shape[1] == columns
    return address(rows) + np.arange(len(rows), dtype=np.int64) * columns * rows.itemsize
