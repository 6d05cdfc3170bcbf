"""What the CPU's backend patches and uses in vLLM."""

from adapter_server.bridge.contract.terms import Patch, Use

# The direct pass repeats the arithmetic of these modules, which was read up to this release.
# From 0.35 on, vLLM runs Llama and Qwen2 on the layers of Transformers instead.
DIRECT_MODULES = tuple(f"vllm.model_executor.models.{name}" for name in ("llama", "qwen2", "qwen3"))
LAST_DIRECT = "0.36"

_LORAS = "lora.model_manager:LoRAModelManager"
_LORA_LAYER = "lora.layers.base_linear:BaseLinearLayerWithLoRA"
_ATTENTION = "model_executor.layers.attention:Attention"
_MOE = "model_executor.layers.fused_moe"
_MAMBA = "model_executor.layers.mamba.mamba_mixer"
_CPU_EXPERTS = "A CPU's kernel for experts takes no LoRA, and packs their weights."
_SCHEDULE_ATTENTION = "cpu_attn_get_scheduler_metadata(num_reqs, ..., causal, kv_cache_dtype)"
_NO_SCAN = "A CPU has no kernel for the recurrence of the first Mamba."
_OUR_KERNEL = "The CPU kernel copies weights per token, and gives base requests the last slot."

# These put our kernels in.
WRAP_LAYER = Patch("lora.model_manager:from_layer(layer, max_loras, ...)", _OUR_KERNEL)
LORA_DEVICE = Patch(
    "lora.layers.base_linear:_get_lora_device(base_layer)",
    "It reads a weight that the CPU's kernel for 8-bit integers has taken away.",
)
KERNELS = Patch(f"{_LORAS}.punica_wrapper_mapping", _OUR_KERNEL)
FILL_SLOT = Patch(f"{_LORA_LAYER}.set_lora(index, lora_a, lora_b)", _OUR_KERNEL)
CLEAR_SLOT = Patch(f"{_LORA_LAYER}.reset_lora(index)", _OUR_KERNEL)
ROUND_ONCE = Patch(
    f"{_LORA_LAYER}.apply(x, bias)", "It rounds both before and after it adds a LoRA."
)
PACK_EXPERTS = Patch(
    f"{_MOE}.experts.cpu_moe:CPUUnquantizedExperts.process_weights_after_loading(layer)",
    _CPU_EXPERTS,
)
RUN_EXPERTS = Patch(
    f"{_MOE}.routed_experts:RoutedExperts.forward_modular(x, topk_weights, topk_ids, ...)",
    _CPU_EXPERTS,
)
CPU_LINEAR = Patch(
    "model_executor.layers.utils:dispatch_cpu_unquantized_gemm.cpu_linear",
    "Without 16-bit instructions, torch multiplies a batch one dot product at a time.",
)
CHOOSE_PRODUCT = Patch(
    "model_executor.layers.utils:dispatch_cpu_unquantized_gemm(layer, remove_weight)",
    "With AVX2 alone, 16-bit weights are read at a third of the speed of memory.",
)
DECODE = Patch(
    "model_executor.models.llama:LlamaModel.forward"
    "(input_ids, positions, intermediate_tensors, inputs_embeds, ...)",
    "Python's dispatch takes most of a step with few tokens. We repeat these releases' layers.",
    until=LAST_DIRECT,
)
CALL_DIRECTLY = Patch(
    f"{_ATTENTION}.use_direct_call",
    "Only a compiler needs attention to be an operator, and its dispatch is slow.",
    until=LAST_DIRECT,
)

# These mend vLLM's layers.
CPU_ROTARY = Patch(
    "model_executor.layers.rotary_embedding.base:RotaryEmbedding.forward_cpu"
    "(positions, query, key)",
    "Its kernel misreads inputs that have a dimension for the head.",
)
SCAN_PROMPTS = Patch(f"{_MAMBA}:selective_scan_fn", _NO_SCAN, until="0.34")
SCAN_TOKEN = Patch(f"{_MAMBA}:selective_state_update", _NO_SCAN, until="0.34")
GROUP_EXPERTS = Patch(
    f"{_MOE}.router.cpu_router:CPURouter.use_grouped_topk",
    "Only its routing by groups applies a correction bias, or takes sigmoid scores.",
)
STATE_CACHE = Patch(
    f"{_MAMBA}2:MambaMixer2.get_kv_cache_spec(vllm_config)",
    "A CPU cannot save a state within a step, so a prompt that fills a block kills the engine.",
    until="0.34",
)

USES = (
    Use("_custom_ops", _SCHEDULE_ATTENTION, until="0.33"),
    Use("_cpu_ops", _SCHEDULE_ATTENTION, since="0.34"),
    Use(
        "v1.attention.backends.cpu_attn:CPUAttentionMetadata",
        "num_actual_tokens query_start_loc seq_lens block_table scheduler_metadata causal "
        "max_query_len max_seq_len slot_mapping",
    ),
    Use(
        f"{_MOE}.router.cpu_router:CPURouter",
        "num_expert_group topk_group scoring_func e_score_correction_bias custom_routing_function",
    ),
    Use(
        "lora.punica_wrapper.punica_cpu:PunicaWrapperCPU",
        "update_metadata(mapping, lora_index_to_id, ...) "
        "add_lora_linear(y, x, lora_a_stacked, ...)",
    ),
    Use("forward_context:ForwardContext", "attn_metadata slot_mapping", until=LAST_DIRECT),
    Use(
        "forward_context",
        "set_forward_context(attn_metadata, vllm_config, ..., slot_mapping)",
        until=LAST_DIRECT,
    ),
    Use(
        "v1.attention.backends.cpu_attn:CPUAttentionBackendImpl",
        "scale sliding_window logits_soft_cap alibi_slopes sinks kv_cache_dtype",
    ),
    Use(
        "model_executor.layers.layernorm:RMSNorm",
        "register_oot forward_native(x, residual) has_weight variance_size_override",
    ),
)
