"""Why vLLM cannot run a kind of adapter on this model with these flags."""

import os
from argparse import Namespace
from typing import Any

import torch
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.model_executor.models.interfaces import supports_lora
from vllm.platforms import current_platform
from vllm.tokenizers.registry import tokenizer_args_from_config

from adapter_commons.errors import StartupError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel
from lora_bridge.config import MERGE_REMEDY
from lora_bridge.factors import EMBEDDING, HEAD, USUAL_PARTS, last_name
from lora_bridge.fit import BYPASSED_LAYERS

# Other mixtures of experts take LoRA only when one is wanted, since it may stop their start.
_CPU_MIXTURES = ("gpt_oss", "mixtral", "qwen3_moe")
# vLLM takes no LoRA on these, and we do by default.
_OLDER_MODELS = ("gpt2", "falcon", "bloom")
# These classes' vision towers have been compared with PEFT's, and so have those that they share.
_TOWERS = (
    *("Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe"),
    *("Gemma3", "Gemma4", "Mistral3"),
)
_FUSED = [{whole, *parts} for whole, parts in USUAL_PARTS.items()]


def takes_lora(args: Namespace, module: str) -> bool:
    """vLLM adapts a fused layer whole if `--lora-target-modules` names it, or any of its parts."""
    name = "experts" if ".experts." in module else last_name(module)
    chosen = set(args.lora_target_modules or ())
    together = next((names for names in _FUSED if name in names), {name})
    is_chosen = not chosen or chosen & together or name in (EMBEDDING, HEAD)
    return bool(is_chosen) and not module.endswith(BYPASSED_LAYERS)


def why_heads_are_off(args: Namespace) -> str | None:
    """An adapter of the head must know which rows of the logits are its own."""
    needs = "an adapter of the output head or of the vocabulary"
    if getattr(args, "enable_batch_sharded_sampling", False):
        return f"{needs} needs whole logits; restart without --enable-batch-sharded-sampling"
    return None


def why_no_tokens_are_added(args: Namespace) -> str | None:
    speculation = args.speculative_config or {}
    conflicts = {
        "draft_sample_method": speculation.get("draft_sample_method") == "probabilistic",
        "use_heterogeneous_vocab": speculation.get("use_heterogeneous_vocab"),
    }
    for option in filter(conflicts.get, conflicts):
        return f"with {option}, the draft model must know every token; restart without that option"
    return why_heads_are_off(args)


def why_experts_cannot_run(args: Namespace, config: Any) -> str | None:
    if not config.is_moe:
        return "this model has none; leave the flag out, or serve another model"
    if args.lora_target_modules and "experts" not in args.lora_target_modules:
        return "--lora-target-modules leaves them out; add `experts` to it"
    if args.enable_eplb:
        return "--enable-eplb moves experts away from their LoRA; restart without it"
    if current_platform.is_cpu() and config.quantization:
        return "a CPU adapts no quantised experts; serve the model's 16-bit weights"
    if current_platform.is_cpu() and args.enable_expert_parallel:
        return "a CPU cannot adapt them with --enable-expert-parallel; restart without it"
    return None


def why_towers_are_off(args: Namespace, config: Any) -> str | None:
    if config.architecture.removesuffix("ForConditionalGeneration") not in _TOWERS:
        if config.architecture == "PixtralForConditionalGeneration":
            flags = "--config-format hf --load-format safetensors --tokenizer-mode hf"
            return f"a trained tower does not fit Mistral's own file format; restart with {flags}"
        return f"a trained tower is not applied to {config.architecture}; {MERGE_REMEDY}"
    if config.using_transformers_backend():
        return "a trained tower needs vLLM's own layers; restart with --model-impl vllm"
    if not (config.multimodal_config and config.multimodal_config.get_limit_per_prompt("image")):
        return "this server takes no images; restart without the flag that forbids them"
    for option in ("compile_mm_encoder", "cudagraph_mm_encoder"):
        if getattr(args.compilation_config, option):
            return f"a trained tower must run eagerly; restart without {option}"
    return None


def why_tokenizers_are_off(config: Any) -> str | None:
    own = "it has a tokenizer or generation settings of its own"
    if config.skip_tokenizer_init:
        return f"{own}, and the server has no tokenizer; restart without --skip-tokenizer-init"
    if config.hf_text_config.model_type == "gpt_oss":
        return f"{own}, which vLLM's chats with this model would ignore; remove those files"
    if (mode := tokenizer_args_from_config(config)[0]) != "hf":
        return f"{own}, and the server's is in the mode {mode!r}; restart with --tokenizer-mode hf"
    return None


def _why_lora_is_off(args: Namespace, config: Any, base: BaseModel, wanted: bool) -> str | None:
    if args.enable_lora is False:
        return "LoRA is turned off; restart without --no-enable-lora"
    if base.model_type == "zamba2":
        return f"vLLM shares this model's blocks between layers, and PEFT does not; {MERGE_REMEDY}"
    is_usual = supports_lora(get_model_cls(config)) or base.model_type in _OLDER_MODELS
    # Any other model gets LoRA from us, as long as a proof can vouch for that.
    if not (is_usual or base.checkpoint.modules):
        return f"vLLM has no LoRA support for {config.architecture}; {MERGE_REMEDY}"
    if config.dtype == torch.float32 and not current_platform.is_cpu():
        return "vLLM's GPU kernels for LoRA take 16 bits only; restart with --dtype bfloat16"
    if config.is_moe and args.data_parallel_size > 1:
        return (
            "with --data-parallel-size on a mixture of experts, vLLM loses loaded LoRAs or cannot "
            "unload them; use --tensor-parallel-size, or several replicas"
        )
    compiles = current_platform.is_cpu() and args.compilation_config.mode
    is_proven = current_platform.is_cpu() and base.model_type in _CPU_MIXTURES
    conflicts = (
        (config.is_moe and not is_proven) or args.enable_dbo or args.speculative_config or compiles
    )
    conflicts = conflicts or not is_usual or getattr(args, "enable_batch_sharded_sampling", False)
    if conflicts and not (wanted or args.enable_lora or args.enable_expert_adapters):
        return "LoRA is off by default with this model or these flags; restart with --enable-lora"
    return None


def _why_prefixes_are_off(
    args: Namespace, config: Any, base: BaseModel, wanted: bool
) -> str | None:
    if args.enable_prefix_adapters is False:
        return "prefixes are turned off; restart without --no-enable-prefix-adapters"
    obstacle = base.why_no_prefix or _why_flags_allow_no_prefix(args, config)
    if obstacle and args.enable_prefix_adapters:
        raise StartupError(f"--enable-prefix-adapters is not supported: {obstacle}")
    if not obstacle and not (wanted or args.enable_prefix_adapters):
        return "prefixes are off by default; restart with --enable-prefix-adapters"
    return obstacle


def why_model_takes_no_prefix(config: Any) -> str | None:
    """The workers check their attention layers as well, in the self-check."""
    if config.use_mla:
        return "latent attention keeps compressed keys and values, and no prefix; use a soft prompt"
    if config.is_hybrid or config.is_attention_free:
        return "this model does not keep plain keys and values in each layer; use a soft prompt"
    text = config.hf_text_config.to_dict()
    varying = {key for layer in (text.get("per_layer_config") or {}).values() for key in layer}
    varying |= set(filter(text.get, ("num_kv_shared_layers", "H_cycles")))
    # PEFT cuts a prefix to the size of each of these models' layers.
    is_gemma = config.hf_text_config.model_type.startswith(("gemma3n", "gemma4"))
    is_uneven = varying - ({"head_dim", "num_kv_shared_layers"} if is_gemma else set())
    if is_uneven or text.get("v_head_dim") not in (None, config.get_head_size()):
        return "this model's layers do not all keep a KV cache of one shape; use a LoRA"
    # vLLM permutes their query and key weights as it loads them.
    if config.hf_text_config.model_type in ("llama4_text", "k2_horizon"):
        return "vLLM keeps this model's keys in another order than PEFT; use a soft prompt"
    return None


def _why_flags_allow_no_prefix(args: Namespace, config: Any) -> str | None:
    conflicts = {
        # Offloading takes the place of any other connector.
        "--kv-offloading-size": args.kv_offloading_size,
        # These two can make the scheduler ignore what a connector offers.
        "--scheduler-cls": args.scheduler_cls,
        "--enable-return-routed-experts": getattr(args, "enable_return_routed_experts", False),
        "--aux-output-config": getattr(getattr(args, "aux_output_config", None), "enabled", False),
        # vLLM refuses every connector then.
        "expandable_segments:True in PYTORCH_CUDA_ALLOC_CONF": not config.enable_cumem_allocator
        and "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""),
    }
    for option in filter(conflicts.get, conflicts):
        return f"prefixes do not work with {option}; restart without it"
    return None


# The kinds that lean on vLLM's own machinery. The last argument says whether one is wanted.
WHY_OFF = {Kind.LORA: _why_lora_is_off, Kind.PREFIX: _why_prefixes_are_off}
