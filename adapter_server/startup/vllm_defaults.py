"""Fills in the engine settings that the user left open, from the model, machine and adapters."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import astuple
from math import prod
from typing import Any, Protocol

import psutil
import torch
from vllm import envs
from vllm.config import CacheConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.model_executor.models.interfaces import supports_lora
from vllm.platforms import current_platform
from vllm.utils.cpu_resource_utils import get_memory_node_info
from vllm.utils.import_utils import resolve_obj_by_qualname

from adapter_commons.adapter import Kind
from adapter_commons.base_model import BaseModel, CacheShape
from adapter_commons.checkpoint import Checkpoint
from adapter_commons.errors import StartupError
from adapter_server.limits import CONFIG_KEY, Limits
from adapter_server.startup.flags import DEFAULT_SLOT_TOKENS
from adapter_server.startup.vllm_prefix_support import (
    why_prefixes_cannot_run,
    with_prefix_connector,
)
from lora_bridge.config import MERGE_REMEDY
from lora_bridge.fit import slot_rank_for

_WORKER = "adapter_server.engine.vllm_worker.AdapterWorker"
_DEFAULT_LORA_RANK = 64
_HOST_LORAS = 32
_MAX_HOST_LORAS = 1024
# On a CPU a slot holds no weights, so it costs nothing.
_CPU_LORA_SLOTS, _GPU_LORA_SLOTS = 32, 4
# A LoRA on all linear layers of a Llama-like block has about this many values per rank and width.
_LORA_SIZE_FACTOR = 18
# vLLM's 128 is longer than most soft prompts, which could then never be cached.
_CPU_BLOCK_SIZE = 32
_CPU_KV_CACHE_BYTES = 2 * 2**30


def load_model_config(args: Namespace) -> Any:
    """vLLM's `ModelConfig`, without an engine."""
    try:
        config = AsyncEngineArgs.from_cli_args(args).create_model_config()
    except (OSError, ValueError) as error:
        raise StartupError(f"the base model {args.model!r} cannot be set up: {error}") from error
    if config.runner_type != "generate" or config.is_encoder_decoder:
        raise StartupError(
            f"{args.model!r} would not run as a causal language model (see --runner); serve "
            "pooling and encoder-decoder models with plain `vllm serve`"
        )
    # The self-check cannot see this one, since both of its runs start from embeddings.
    if getattr(config.hf_text_config, "hidden_size_per_layer_input", None):
        raise StartupError(
            f"{args.model!r} has per-layer token embeddings, which vLLM leaves out when it runs "
            "from input embeddings, as this server does; serve it with plain `vllm serve`"
        )
    return config


def describe_base_model(args: Namespace, config: Any) -> BaseModel:
    return BaseModel(
        checkpoint=Checkpoint(
            args.model, args.revision, args.download_dir, args.tokenizer, args.tokenizer_revision
        ),
        served_names=tuple(args.served_model_name or [args.model]),
        model_type=config.hf_text_config.model_type,
        embedding_width=config.get_inputs_embeds_size(),
        dtype=config.dtype,
        max_model_len=config.max_model_len,
        cache_shape=_cache_shape(config),
    )


class Sized(Protocol):
    @property
    def kind(self) -> Kind: ...
    @property
    def virtual_tokens(self) -> int: ...
    @property
    def rank(self) -> int: ...


def choose_limits(args: Namespace, config: Any, adapters: Sequence[Sized]) -> Limits:
    """`adapters` are those that are given or stored."""
    virtual_tokens = [a.virtual_tokens for a in adapters if a.kind is Kind.SOFT_PROMPT]
    ranks = [adapter.rank for adapter in adapters if adapter.rank]
    has_prefix = any(adapter.kind is Kind.PREFIX for adapter in adapters)
    slot_tokens = args.max_prompt_adapter_tokens or max([DEFAULT_SLOT_TOKENS, *virtual_tokens])
    default_lora_slots = _CPU_LORA_SLOTS if current_platform.is_cpu() else _GPU_LORA_SLOTS
    lora_slots = args.max_loras or min(default_lora_slots, args.max_cpu_loras or _HOST_LORAS)
    lora_rank = args.max_lora_rank or slot_rank_for(max([_DEFAULT_LORA_RANK, *ranks]))
    return Limits(
        slots=args.max_prompt_adapters,
        slot_tokens=slot_tokens,
        host_prompts=args.max_cpu_prompt_adapters,
        host_prefixes=args.max_cpu_prefix_adapters,
        lora_slots=lora_slots,
        lora_rank=lora_rank,
        host_loras=args.max_cpu_loras or max(lora_slots, _host_loras(config, lora_rank)),
        tables=args.max_embedding_adapters,
        max_activation_tokens=args.max_activation_tokens,
        max_activation_bytes=args.max_activation_mib * 2**20,
        max_waiting=args.max_waiting_requests,
        max_adapter_bytes=args.max_adapter_mib * 2**20,
        max_request_bytes=args.max_request_mib * 2**20,
        max_request_sequences=args.max_request_sequences,
        lora_off=_why_lora_is_off(args, config, wanted=bool(args.enable_lora or ranks)),
        prefixes_off=_why_prefixes_are_off(args, config, wanted=has_prefix),
    )


def engine_flags(args: Namespace, config: Any, limits: Limits) -> Namespace:
    """`args` as vLLM is to see them. Adapters never reach it by flag."""
    flags = Namespace(**vars(args))
    flags.lora_modules = None
    del flags.admin_key, flags.catalog  # vLLM logs its flags.
    flags.shutdown_timeout = args.shutdown_timeout or 0
    flags.enable_lora = limits.lora_off is None
    flags.max_loras = limits.lora_slots
    flags.max_lora_rank = limits.lora_rank
    flags.max_cpu_loras = limits.host_loras
    slots = [limits.slots, limits.slot_tokens, limits.tables]
    flags.additional_config = {**args.additional_config, CONFIG_KEY: slots}
    flags.worker_cls = _worker_class(args.worker_cls)
    flags.enable_lora_embedding_modules = False  # Our worker adapts those itself.
    if limits.prefixes_off is None:
        flags.kv_transfer_config = with_prefix_connector(args.kv_transfer_config)
    if current_platform.is_cpu():
        # LoRA turns compilation off there anyway, but only this turns vLLM's own kernels on.
        flags.enforce_eager = args.enforce_eager or flags.enable_lora
        flags.block_size = args.block_size or _CPU_BLOCK_SIZE
        sized = args.kv_cache_memory_bytes or envs.VLLM_CPU_KVCACHE_SPACE
        if not sized and args.gpu_memory_utilization == CacheConfig.gpu_memory_utilization:
            flags.kv_cache_memory_bytes = _cpu_kv_cache_bytes(config)
    return flags


def _why_lora_is_off(args: Namespace, config: Any, wanted: bool) -> str | None:
    if args.enable_lora is False:
        return "LoRA is turned off; restart without --no-enable-lora"
    if not supports_lora(get_model_cls(config)):
        return f"vLLM has no LoRA support for {config.architecture}; {MERGE_REMEDY}"
    if config.dtype == torch.float32 and not current_platform.is_cpu():
        return "vLLM's GPU kernels for LoRA take 16 bits only; restart with --dtype bfloat16"
    compiles = current_platform.is_cpu() and args.compilation_config.mode
    conflicts = config.is_moe or args.enable_dbo or args.speculative_config or compiles
    if not wanted and (conflicts or getattr(args, "enable_batch_sharded_sampling", False)):
        return "LoRA is off by default with this model or these flags; restart with --enable-lora"
    return None


def _why_prefixes_are_off(args: Namespace, config: Any, wanted: bool) -> str | None:
    if args.enable_prefix_adapters is False:
        return "prefixes are turned off; restart without --no-enable-prefix-adapters"
    obstacle = why_prefixes_cannot_run(args, config, describe_base_model(args, config))
    if obstacle and args.enable_prefix_adapters:
        raise StartupError(f"--enable-prefix-adapters is not supported: {obstacle}")
    if not obstacle and not (wanted or args.enable_prefix_adapters):
        return "prefixes are off by default; restart with --enable-prefix-adapters"
    return obstacle


def _host_loras(config: Any, rank: int) -> int:
    """As many of the largest as fit into a quarter of the free memory, within bounds."""
    values = config.get_total_num_hidden_layers() * config.get_hidden_size() * rank
    size = values * _LORA_SIZE_FACTOR * config.dtype.itemsize
    fitting: int = get_memory_node_info().available_memory // 4 // size
    return min(max(fitting, _HOST_LORAS), _MAX_HOST_LORAS)


def _cache_shape(config: Any) -> CacheShape:
    layers, heads = config.get_total_num_hidden_layers(), config.get_total_num_kv_heads()
    return CacheShape(layers, heads, config.get_head_size())


def _worker_class(chosen: str) -> str:
    if chosen == "auto":
        return _WORKER
    if not issubclass(resolve_obj_by_qualname(chosen), resolve_obj_by_qualname(_WORKER)):
        raise StartupError(
            f"--worker-cls {chosen} would not apply adapters; subclass {_WORKER}, or use "
            "--worker-extension-cls"
        )
    return chosen


def _cpu_kv_cache_bytes(config: Any) -> int:
    """Modest, but enough for one request of full length if half the free memory allows."""
    values_per_token = 2 * prod(astuple(_cache_shape(config)))
    one_request = (config.max_model_len + 2 * _CPU_BLOCK_SIZE) * values_per_token
    wanted = max(_CPU_KV_CACHE_BYTES, one_request * config.dtype.itemsize)
    return int(min(wanted, psutil.virtual_memory().available // 2))
