"""Runs the tokens that have a LoRA on experts apart from vLLM's CPU kernel."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

from adapter_commons.identity.checkpoint import LinearShape
from adapter_cpu.lora.experts import ACTIVATIONS, ExpertFactors, Linear, PlainExperts
from adapter_cpu.lora.factors import FactorPair
from adapter_server.bridge.contract import cpu as patches
from adapter_server.bridge.contract import worker as worker_patches
from adapter_server.bridge.worker.lora.experts import expert_shapes
from lora_bridge.factors import Factors


class CpuExperts:
    """Stands where `Experts` does. It keeps a second copy of all experts' weights."""

    def __init__(self, dtype: torch.dtype, linear: Linear) -> None:
        self.shapes: dict[str, LinearShape] = {}
        self._dtype, self._linear = dtype, linear
        self._plain: dict[Any, PlainExperts] = {}
        # By layer, the names of its two matrices and its `FusedMoEConfig`.
        self._layers: dict[str, tuple[list[str], Any]] = {}
        self._loras: dict[int, dict[str, ExpertFactors]] = {}
        # The LoRA of each token of the step, if any of them is in `_loras`.
        self._owners = torch.empty(0)
        self._active: set[int] = set()

    @contextmanager
    def keeping_weights(self) -> Iterator[None]:
        """Load the model within it. vLLM packs the weights into a form that only it can read."""

        def keep_and_pack(pack: Any, kernel: Any, layer: Any) -> None:
            if not layer.apply_router_weight_on_input:
                self._plain[layer] = PlainExperts(
                    [layer.w13_weight.data.clone(), layer.w2_weight.data.clone()],
                    [b if b is None else b.clone() for b in (kernel.w1_bias, kernel.w2_bias)],
                    ACTIVATIONS[layer.activation.value],
                    self._linear,
                )
            pack(kernel, layer)

        with patches.PACK_EXPERTS.during(CPUUnquantizedExperts, keep_and_pack):
            yield

    def attach(self, manager: Any) -> None:
        for name, runner in manager.model.named_modules():
            if isinstance(runner, MoERunner) and (plain := self._plain.get(runner.routed_experts)):
                self.shapes |= (shapes := expert_shapes(name, runner.moe_config))
                self._layers[name] = list(shapes), runner.moe_config
                patches.RUN_EXPERTS.around(runner.routed_experts)(partial(self._run, name, plain))

        @worker_patches.MAP_TOKENS.around(manager)
        def map_and_plan(map_tokens: Any, mapping: Any) -> None:
            map_tokens(mapping)
            self._active = self._loras.keys() & mapping.index_mapping if self._loras else set()
            if self._active:
                self._owners = torch.tensor(mapping.index_mapping)

    def load(self, lora_id: int, factors: Mapping[str, Factors]) -> dict[str, Any]:
        """vLLM holds nothing of them."""
        own: dict[str, ExpertFactors] = {
            layer: [
                self._share(factors[name], config, is_down=bool(at)) if name in factors else None
                for at, name in enumerate(names)
            ]
            for layer, (names, config) in self._layers.items()
            if factors.keys() & names
        }
        if own:
            self._loras[lora_id] = own
        return {}

    def drop(self, lora_id: int) -> None:
        self._loras.pop(lora_id, None)
        self._active.discard(lora_id)

    def _share(self, factors: Factors, config: Any, *, is_down: bool) -> FactorPair:
        """Each rank has a part of every expert's inner width."""
        a, b = factors.a, factors.b
        if is_down:
            a = a.chunk(config.tp_size, dim=2)[config.tp_rank]
        else:
            halves = 1 if config.activation.value == "swigluoai" else 2
            by_rank = torch.unflatten(b, 1, (halves, config.tp_size, -1))
            b = by_rank[:, :, config.tp_rank].flatten(1, 2)
        return FactorPair(*(factor.to(self._dtype, copy=True).contiguous() for factor in (a, b)))

    def _run(
        self,
        layer: str,
        plain: PlainExperts,
        run: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **rest: Any,
    ) -> Any:
        loras = {at: self._loras[at][layer] for at in self._active if layer in self._loras[at]}
        if not loras:
            return run(x, topk_weights, topk_ids, **rest)
        rows = torch.isin(self._owners, torch.tensor([*loras])).nonzero()[:, 0]
        others, y = torch.ones(len(x), dtype=torch.bool), torch.empty_like(x)
        others[rows] = False
        y[rows] = plain.run(x[rows], topk_ids[rows], topk_weights[rows], self._owners[rows], loras)
        if len(rows) < len(x):
            y[others] = run(x[others], topk_weights[others], topk_ids[others], **rest)
        return y
