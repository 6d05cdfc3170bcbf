"""A model of vLLM on the CPU's backend, in this process. A test makes its steps."""

import os
from contextlib import contextmanager
from itertools import accumulate
from types import SimpleNamespace
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from vllm import ModelRegistry, distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.lora.layers import LoRAMapping
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import llama, mistral, phi3, qwen2, qwen3
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

from adapter_commons.worker.step import Segment, Step
from adapter_server.bridge.messages import CPU_KERNELS_KEY, ROOM_KEY
from adapter_server.bridge.worker.backend import backend_for
from adapter_server.bridge.worker.cpu.attention import scheduled
from adapter_server.bridge.worker.lora.setup import attach_loras, loading_with_lora
from tests.support.models import VOCAB

BLOCK, BLOCKS_EACH, REQUESTS = 32, 2, 6
_CLASSES = (
    *(llama.LlamaForCausalLM, mistral.MistralForCausalLM, phi3.Phi3ForCausalLM),
    *(qwen2.Qwen2ForCausalLM, qwen3.Qwen3ForCausalLM),
)


@contextmanager
def one_rank(folder):
    """Make each `CpuModel` within it."""
    with patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"), patch.dict(ModelRegistry.models):
        # vLLM would start a process to inspect each class that it has not imported.
        for each in _CLASSES:
            ModelRegistry.register_model(each.__name__, each)
        with set_current_vllm_config(VllmConfig()):
            distributed.init_distributed_environment(1, 0, f"file://{folder}/rank", 0, "gloo")
            distributed.initialize_model_parallel()
        try:
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


class CpuModel(LoRAModelRunnerMixin):
    # As in the V2 runner, which needs no mends.
    req_states = None

    def __init__(self, folder, dtype="float32", kernels="all", **settings):
        ours = {CPU_KERNELS_KEY: kernels, ROOM_KEY: [VOCAB, 0, False, False]}
        settings = {"max_num_batched_tokens": 256, "max_num_seqs": REQUESTS} | settings
        config = EngineArgs(
            folder,
            dtype=dtype,
            additional_config=ours,
            **dict.fromkeys(("enforce_eager", "enable_lora", "skip_tokenizer_init"), True),
            **{"max_loras": 4, "max_lora_rank": 32, "use_tqdm_on_load": False} | settings,
        ).create_engine_config()
        self.vllm_config, self.device = config, torch.device("cpu")
        self.model_config, self.lora_config = config.model_config, config.lora_config
        self.backend = backend_for(self)
        # vLLM's loader would spend most of a test's time on collecting garbage.
        with set_current_vllm_config(config), patch("gc.collect"):
            with self.backend.loading(), loading_with_lora(self):
                model = get_model(vllm_config=config)
                self.model = self.load_lora_model(model, config, self.device)
            self.backend.loaded(self.model)
            self.loras = attach_loras(self, self.backend)
        self._attentions = [layer.self_attn.attn for layer in self.model.model.layers]
        for layer in self._attentions:
            shape = (REQUESTS * BLOCKS_EACH, layer.num_kv_heads, BLOCK, 2 * layer.head_size)
            layer.kv_cache = torch.zeros(shape, dtype=self.model_config.dtype)
            layer.isa = cpu_attn._get_attn_isa(self.model_config.dtype, BLOCK, layer.head_size)
        self.backend.warmed_up(self.loras)
        self._requests = {}

    def request_for(self, name):
        lora_id = len(self._requests) + 1
        return self._requests.setdefault(name, LoRARequest(name, lora_id, name))

    def load_lora(self, name, folder):
        """Its scale must be 1."""
        self.loras.load(self.request_for(name), load_file(folder / "adapter_model.safetensors"))

    @torch.inference_mode()
    def step(self, *requests, reads_all=True):
        """The last hidden states of each request's new rows, or only of its last one.

        A request has `embeds` of its new rows, how many it has `computed`, a `lora` and `stamps`.
        """
        counts = [len(each.embeds) for each in requests]
        starts, x = [0, *accumulate(counts)], torch.cat([each.embeds for each in requests])
        spans = [torch.arange(len(each.embeds)) + each.computed for each in requests]
        tables = torch.arange(REQUESTS * BLOCKS_EACH).view(BLOCKS_EACH, -1).T.flip(1)
        slots = torch.cat(
            [tables[at, span // BLOCK] * BLOCK + span % BLOCK for at, span in enumerate(spans)]
        )
        lengths, dtype = [int(span[-1]) + 1 for span in spans], self.model_config.dtype
        batch = cpu_attn.CPUAttentionMetadata(
            max_query_len=max(counts),
            max_seq_len=max(lengths),
            block_table=tables.int().contiguous(),
            slot_mapping=slots,
            **scheduled(self._attentions[0], dtype, starts, lengths, causal=True),
        )
        ids = [self._requests[each.lora].lora_int_id if each.lora else 0 for each in requests]
        by_row = torch.tensor(ids).repeat_interleave(torch.tensor(counts)).tolist()
        mapping = LoRAMapping(tuple(by_row), tuple(ids), is_prefill=True)
        self.lora_manager.set_active_adapters({*self._requests.values()}, mapping)
        segments = [
            Segment(each.stamps, range(start, start + len(each.embeds)), each.computed)
            for each, start in zip(requests, starts, strict=False)
        ]
        self.backend.plan(Step(segments, torch.empty(0), x), (), ())
        if self.backend._direct and not reads_all:
            self.backend._direct.read = torch.tensor(starts[1:]).numpy() - 1
        steps = {layer.layer_name: batch for layer in self._attentions}
        with set_forward_context(steps, self.vllm_config, slot_mapping=dict.fromkeys(steps, slots)):
            hidden = self.model(None, torch.cat(spans), None, x.to(dtype))
        return [rows if reads_all else rows[-1:] for rows in hidden.float().split(counts)]


def request(embeds, computed=0, lora=None, stamps=None):
    return SimpleNamespace(embeds=embeds, computed=computed, lora=lora, stamps=stamps or {})
