"""Runs the model's first layers between two engine steps, in the worker process."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention

from adapter_server.activations.attention import AttentionRule, attend
from adapter_server.activations.query import Job, Output, tensor_key
from adapter_server.bridge.contract import worker as patches


class _DeepEnoughError(Exception):
    """Leaves the model's forward pass."""


class FirstLayers:
    """One job's pass. `prefix` is `[layers, key and value, tokens, heads, head size]`."""

    def __init__(self, model: Any, config: Any, job: Job, prefix: torch.Tensor | None) -> None:
        self._model, self._config, self._job = model, config, job
        # The keys and values of the positions so far, by layer.
        self._seen = {} if prefix is None else dict(enumerate(prefix))
        self._position = 0 if prefix is None else prefix.shape[2]
        self._pieces: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._weights: dict[str, torch.Tensor] = {}

    def run(
        self, embeds: torch.Tensor, set_lora: Callable[[range], None]
    ) -> dict[str, torch.Tensor]:
        """The real tokens' activations, in float32 on the CPU. Weights are of this rank's heads.

        `set_lora` gets the positions of each chunk. None is longer than a step, for which the
        engine's buffers are sized.
        """
        with ExitStack() as hooks:
            self._attach(hooks)
            for chunk in torch.split(embeds, self._config.scheduler_config.max_num_batched_tokens):
                set_lora(range(self._position, self._position + len(chunk)))
                positions = torch.arange(len(chunk), device=chunk.device) + self._position
                context = set_forward_context(None, self._config, skip_compiled=True)
                with context, suppress(_DeepEnoughError):
                    self._model(input_ids=None, positions=positions, inputs_embeds=chunk)
                self._position += len(chunk)
        return {key: torch.cat(pieces) for key, pieces in self._pieces.items()} | self._weights

    @property
    def _virtual_rows(self) -> int:
        """How many rows of the current chunk are virtual tokens."""
        return max(self._job.virtual_tokens - self._position, 0)

    def _attach(self, hooks: ExitStack) -> None:
        model = self._model
        names = [name for name, module in model.named_modules() if isinstance(module, Attention)]
        for layer, name in enumerate(names[: max(self._job.layers) + 1]):
            core, attention, block = (
                model.get_submodule(name.rsplit(".", up)[0]) for up in range(3)
            )
            hooks.enter_context(patches.ATTEND.during(core, partial(self._attend, layer, core)))
            hooks.enter_context(
                attention.register_forward_hook(partial(self._after_attention, layer))
            )
            hooks.enter_context(block.register_forward_hook(partial(self._after_block, layer)))

    def _wants(self, layer: int, output: Output) -> bool:
        return layer in self._job.layers and output in self._job.outputs

    def _keep(self, layer: int, output: Output, *terms: torch.Tensor) -> None:
        if self._wants(layer, output):
            rows = [term.flatten(0, -2)[self._virtual_rows :].float() for term in terms]
            self._pieces[tensor_key(layer, output)].append(torch.stack(rows).sum(0).cpu())

    def _after_attention(self, layer: int, _: Any, __: Any, result: Any) -> None:
        # Transformers' layers, which vLLM 0.35 runs for many models, add their weights.
        output = result[0] if isinstance(result, tuple) else result
        self._keep(layer, Output.ATTENTION_OUTPUT, output)

    def _after_block(self, layer: int, _: Any, __: Any, result: Any) -> None:
        # A pair is the last branch's output and the residual, which the next norm would add up.
        terms = result if isinstance(result, tuple) else [result]
        self._keep(layer, Output.HIDDEN_STATES, *terms)
        if layer == max(self._job.layers):
            raise _DeepEnoughError

    def _attend(
        self,
        layer: int,
        core: Any,
        _: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
    ) -> torch.Tensor:
        seen = torch.stack([key, value]).view(2, len(key), core.num_kv_heads, -1)
        if layer in self._seen:
            seen = torch.cat([self._seen[layer].to(seen.device), seen], dim=1)
        self._seen[layer] = seen
        queries, mixed = query.reshape(len(query), core.num_heads, -1), []
        for head, (weights, output) in enumerate(attend(queries, seen[0], seen[1], _rule(core))):
            mixed.append(output)
            if self._wants(layer, Output.ATTENTION_WEIGHTS):
                self._keep_weights(layer, head, core.num_heads, weights)
        return torch.cat(mixed, dim=1).to(query.dtype)

    def _keep_weights(self, layer: int, head: int, heads: int, weights: torch.Tensor) -> None:
        key, tokens = tensor_key(layer, Output.ATTENTION_WEIGHTS), len(self._job.token_ids)
        if key not in self._weights:
            self._weights[key] = torch.zeros(heads, tokens, tokens, dtype=torch.float32)
        real = weights[self._virtual_rows :, self._job.virtual_tokens :]
        rows, columns = real.shape
        self._weights[key][head, columns - rows : columns, :columns] = real


def _rule(core: Any) -> AttentionRule:
    slopes = getattr(core.impl, "alibi_slopes", None)
    return AttentionRule(
        scale=core.impl.scale,
        window=core.sliding_window,
        soft_cap=core.impl.logits_soft_cap,
        alibi_slopes=None if slopes is None else slopes.tolist(),
    )
