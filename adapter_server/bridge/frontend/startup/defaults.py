"""Fills in the engine settings that the user left open, from the model, machine and adapters."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, astuple, replace
from math import ceil, prod
from typing import Any

from vllm import envs
from vllm.config import CacheConfig, KVTransferConfig
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from adapter_commons.admission.limits import Limits
from adapter_commons.errors import StartupError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.kind import Machine, Sized
from adapter_server.bridge.cache_shape import cache_shape, has_layer_embeddings, shared_layers
from adapter_server.bridge.frontend.startup.obstacles import (
    WHY_OFF,
    why_experts_cannot_run,
    why_heads_are_off,
    why_model_takes_no_prefix,
    why_no_tokens_are_added,
    why_tokenizers_are_off,
    why_towers_are_off,
)
from adapter_server.bridge.messages import (
    CPU_KERNELS_KEY,
    ROOM_KEY,
    SHOWS_DRAFTS_KEY,
    SLOTS_KEY,
    EngineRoom,
)
from adapter_server.bridge.plain_layers import is_quantised_on_load
from adapter_server.kinds import KINDS, extra_tokens_for
from adapter_server.startup.memory import free_memory

_WORKER = "adapter_server.engine.vllm_worker.AdapterWorker"
_CONNECTOR = {
    "kv_connector": "PrefixConnector",
    "kv_connector_module_path": "adapter_server.bridge.scheduler.connector",
    # For a consumer, vLLM opens its unchecked multimodal embedding inputs to every client.
    "kv_role": "kv_producer",
}
# vLLM's 128 is longer than most soft prompts, which could then never be cached.
_CPU_BLOCK_SIZE = 32
_CPU_KV_CACHE_BYTES = 2 * 2**30


def describe_base_model(args: Namespace, config: Any) -> BaseModel:
    return BaseModel(
        checkpoint=Checkpoint(
            *(args.model, args.revision, args.download_dir),
            *(args.tokenizer, args.tokenizer_revision, is_quantised_on_load(config)),
        ),
        served_names=tuple(args.served_model_name or [args.model]),
        model_type=config.hf_text_config.model_type,
        embedding_width=config.get_inputs_embeds_size(),
        dtype=config.dtype,
        max_model_len=config.max_model_len,
        cache_shape=cache_shape(config),
        vocabulary=config.get_vocab_size(),
        quantization=config.quantization,
        why_no_prefix=why_model_takes_no_prefix(config),
        why_no_tower=why_towers_are_off(args, config),
        has_layer_embeddings=has_layer_embeddings(config),
        shared_layers=shared_layers(config),
    )


def choose_limits(
    args: Namespace, config: Any, base: BaseModel, adapters: Sequence[Sized]
) -> Limits:
    """`adapters` are those that are given or stored."""
    engines_here = args.data_parallel_size_local or args.data_parallel_size / args.nnodes
    ranks_here = ceil(args.tensor_parallel_size * engines_here)
    share = free_memory() // ranks_here
    machine, rooms = Machine(current_platform.is_cpu(), share), {}
    for name, kind in KINDS.items():
        own = [part for adapter in adapters for part in adapter.stored if part.kind is name]
        rooms[name] = kind.size(args, base, machine, own)
        if name in WHY_OFF:
            rooms[name] = replace(rooms[name], off=WHY_OFF[name](args, config, base, bool(own)))
    if obstacle := why_experts_cannot_run(args, config):
        if args.enable_expert_adapters:
            raise StartupError(f"--enable-expert-adapters is not supported: {obstacle}")
        rooms[Kind.LORA] = replace(
            rooms[Kind.LORA], experts_off=f"it adapts experts, but {obstacle}"
        )
    return Limits(
        rooms,
        vocabulary=base.vocabulary,
        extra_tokens=_extra_tokens(args, base, adapters),
        max_tokenizers=args.max_cpu_tokenizers,
        heads_off=why_heads_are_off(args),
        added_tokens_off=why_no_tokens_are_added(args),
        tokenizers_off=why_tokenizers_are_off(config),
        max_activation_tokens=args.max_activation_tokens,
        max_activation_bytes=args.max_activation_mib * 2**20,
        max_waiting=args.max_waiting_requests,
        max_adapter_bytes=args.max_adapter_mib * 2**20,
        max_request_bytes=args.max_request_mib * 2**20,
        max_reply_bytes=args.max_reply_mib * 2**20,
        max_request_sequences=args.max_request_sequences,
    )


def _extra_tokens(args: Namespace, base: BaseModel, adapters: Sequence[Sized]) -> int:
    obstacle = why_no_tokens_are_added(args)
    if args.max_extra_tokens and obstacle:
        raise StartupError(f"--max-extra-tokens is not supported: {obstacle}")
    if args.max_extra_tokens is not None or obstacle:
        return int(args.max_extra_tokens or 0)
    largest = max((part.vocabulary for each in adapters for part in each.stored), default=0)
    return extra_tokens_for(largest - base.vocabulary)


def engine_flags(args: Namespace, config: Any, limits: Limits) -> Namespace:
    """`args` as vLLM is to see them. Adapters never reach it by flag."""
    flags = Namespace(**vars(args))
    flags.lora_modules = None
    del flags.admin_key, flags.catalog  # vLLM logs its flags.
    flags.shutdown_timeout = args.shutdown_timeout or 0
    loras = limits.rooms[Kind.LORA]
    flags.enable_lora, flags.max_cpu_loras = not loras.off, loras.loaded
    flags.max_loras, flags.max_lora_rank = loras.slots, loras.slot_size
    slots = {kind.value: [r.slots, r.slot_size] for kind, r in limits.rooms.items() if not r.off}
    obstacles = (loras.scales_off, loras.experts_off, why_towers_are_off(args, config))
    takes = (not (loras.off or off) for off in obstacles)
    room = EngineRoom(limits.vocabulary, limits.extra_tokens, *takes)
    flags.additional_config = {**args.additional_config, SLOTS_KEY: slots, ROOM_KEY: list(room)}
    if args.speculative_config:
        flags.additional_config[SHOWS_DRAFTS_KEY] = args.per_request_spec_decode_metrics != "none"
        if not flags.additional_config[SHOWS_DRAFTS_KEY]:
            flags.per_request_spec_decode_metrics = "summary"
    flags.worker_cls = _worker_class(args.worker_cls)
    # Our worker adapts these itself.
    flags.enable_lora_embedding_modules = flags.enable_tower_connector_lora = False
    # The readers have brought every layout of experts into one.
    flags.enable_mixed_moe_lora_format = flags.enable_moe_shared_loras = False
    if not limits.rooms[Kind.PREFIX].off:
        flags.kv_transfer_config = _with_prefix_connector(args.kv_transfer_config)
    if current_platform.is_cpu():
        flags.additional_config[CPU_KERNELS_KEY] = args.cpu_kernels
        # LoRA turns compilation off there anyway, but only this turns vLLM's own kernels on.
        flags.enforce_eager = args.enforce_eager or flags.enable_lora
        flags.disable_chunked_mm_input = args.disable_chunked_mm_input or config.is_mm_prefix_lm
        flags.block_size = args.block_size or _CPU_BLOCK_SIZE
        sized = args.kv_cache_memory_bytes or envs.VLLM_CPU_KVCACHE_SPACE
        if not sized and args.gpu_memory_utilization == CacheConfig.gpu_memory_utilization:
            flags.kv_cache_memory_bytes = _cpu_kv_cache_bytes(config)
    return flags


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
    values_per_token = 2 * prod(astuple(cache_shape(config)))
    one_request = (config.max_model_len + 2 * _CPU_BLOCK_SIZE) * values_per_token
    wanted = max(_CPU_KV_CACHE_BYTES, one_request * config.dtype.itemsize)
    return int(min(wanted, free_memory() // 2))


def _with_prefix_connector(chosen: Any) -> Any:
    """Ours goes before the user's, since the first connector with an offer wins."""
    if chosen is None or chosen.kv_connector is None:
        return KVTransferConfig(**_CONNECTOR)
    theirs = [{name: value for name, value in asdict(chosen).items() if name != "engine_id"}]
    if chosen.kv_connector == "MultiConnector":
        theirs = chosen.kv_connector_extra_config["connectors"]
    return KVTransferConfig(
        kv_connector="MultiConnector",
        kv_role=chosen.kv_role,
        engine_id=chosen.engine_id,
        kv_load_failure_policy=chosen.kv_load_failure_policy,
        kv_connector_extra_config={"connectors": [_CONNECTOR, *theirs]},
    )
