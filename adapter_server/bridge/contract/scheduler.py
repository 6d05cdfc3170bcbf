"""What the engine's process patches and uses in vLLM."""

from adapter_server.bridge.contract.terms import Patch, Use

_GRAMMARS = "v1.structured_output:StructuredOutputManager"
_SCHEDULER, _REQUEST = "v1.core.sched.scheduler:Scheduler", "v1.request:Request"
_BACKEND = "v1.structured_output.backend_"
_COMPILE = "compile_grammar(request_type, grammar_spec, ...)"
_LEFT = "A thread whose mask was given up still has it."
_BAN = "It bans every cache for a scored prompt, and would compute a prefix's placeholders as text."
_SCORE_FROM = "With `score_from`, a scored prompt reads the cache up to its first scored token."

CLEAR_BLOCKS = Patch(
    "v1.kv_cache_interface:KVCacheConfig.needs_kv_cache_zeroing",
    "Attention gives a block's unwritten tail the weight 0, and 0 times an earlier NaN is NaN.",
)
OUTLINES_CACHE = Patch(
    "v1.structured_output.backend_outlines:get_outlines_cache()",
    "It keeps 128 compiled grammars, whatever their size.",
)
GRAMMAR_INIT = Patch(
    f"{_GRAMMARS}.grammar_init(request)",
    "All share one queue, the base model's tokenizer and, up to 0.34, the first request's backend.",
)
STEP_MASKS = Patch(f"{_GRAMMARS}.grammar_bitmask", "One mask can take minutes of a step.")
MASK_TENSOR = Patch(f"{_GRAMMARS}._grammar_bitmask", _LEFT)
MASK_THREADS = Patch(f"{_GRAMMARS}.executor_for_fillmask", _LEFT)
REASONER = Patch(f"{_GRAMMARS}._get_reasoner(request)", "It takes the base model's tokenizer.")
ONE_BACKEND = Use(_GRAMMARS, "backend", until="0.34")
CACHE_BAN = Patch(f"{_REQUEST}.skip_reading_prefix_cache", _BAN, until="0.33")
CACHE_LIMIT = Patch(f"{_REQUEST}.prefix_cache_hit_limit", _BAN, since="0.34")
CACHED_BLOCKS = Patch(
    "v1.core.kv_cache_manager:KVCacheManager.get_computed_blocks(request, ...)",
    f"{_SCORE_FROM} And a sliding window would not keep the end of a shared context.",
)
LONGEST_HIT = Patch(
    "v1.core.kv_cache_coordinator:KVCacheCoordinator.find_longest_cache_hit"
    "(block_hashes, max_cache_hit_length, ...)",
    _SCORE_FROM,
)
BLOCK_KEYS = Patch(
    "v1.core.kv_cache_utils:generate_block_hash_extra_keys"
    "(request, start_token_idx, end_token_idx, start_mm_idx)",
    "Every block gets its LoRA's name, though an activated LoRA acts only on the last ones.",
)
_CONNECTORS = "distributed.kv_transfer.kv_connector.v1"
_UNSALTED = "Some connectors find their entries by token ids alone."
# The calls that give a connector a request or a step, by the release that has brought them.
_CALLS = {
    "0": "on_new_request get_num_new_matched_tokens update_state_after_alloc build_connector_meta "
    "get_loaded_kv_cache_group_ids get_external_cache_hit_sources register_finished_partial_tail "
    "request_finished",
    "0.34": "may_load_async",
    "0.36": "update_state_after_alloc_for_range get_loaded_kv_cache_group_ids_for_prefix "
    "get_loadable_window_group_ids",
}
CONNECTOR_CALLS = tuple(
    Patch(f"{_CONNECTORS}.base:KVConnectorBase_V1.{name}", _UNSALTED, since=since)
    for since, names in _CALLS.items()
    for name in names.split()
)
CONNECTOR_GROUPS = Patch(f"{_CONNECTORS}.base:SupportsHMA.request_finished_all_groups", _UNSALTED)
RESUMED_IDS = Use("v1.core.sched.output:CachedRequestData", "all_token_ids", until="0.33")

TWO_RUNNERS = Use(_SCHEDULER, "use_v2_model_runner prev_step_scheduled_req_ids", until="0.33")
USES = (
    Use("config:SchedulerConfig", "disable_chunked_mm_input long_prefill_token_threshold"),
    Use(_GRAMMARS, "executor tokenizer reasoner_cls _use_async_grammar_compilation"),
    Use(_GRAMMARS, "backends", since="0.35"),
    Use("v1.structured_output.request:StructuredOutputRequest", "_grammar reasoner"),
    Use("envs", "VLLM_XGRAMMAR_CACHE_MB VLLM_REGEX_COMPILATION_TIMEOUT_S"),
    # A grammar's trial runs these in a sandbox, as the engine will.
    Use(
        "sampling_params:SamplingParams",
        "_validate_structured_outputs(model_config, structured_outputs_config, tokenizer)",
    ),
    Use("v1.structured_output.request", "get_structured_output_key(params)"),
    Use(f"{_BACKEND}xgrammar", "validate_xgrammar_grammar(sampling_params)"),
    Use(
        f"{_BACKEND}xgrammar:XgrammarBackend",
        f"{_COMPILE} compiler disable_any_whitespace num_speculative_tokens",
    ),
    Use(f"{_BACKEND}xgrammar:XgrammarGrammar", "ctx"),
    Use(
        f"{_BACKEND}guidance:GuidanceBackend",
        f"{_COMPILE} ll_tokenizer disable_any_whitespace disable_additional_properties",
    ),
    Use(f"{_BACKEND}guidance:GuidanceGrammar", "ll_matcher"),
    Use(f"{_BACKEND}outlines:OutlinesBackend", f"{_COMPILE} vocabulary cache"),
    Use(
        f"{_BACKEND}types:StructuredOutputGrammar",
        "fill_bitmask accept_tokens(request_id, tokens) validate_tokens(tokens) is_terminated() "
        "rollback(num_tokens)",
    ),
    Use(
        _SCHEDULER,
        "schedule update_from_output(scheduler_output, model_runner_output) running "
        "_preempt_request(request, timestamp, drop_stale_output) dynamic_sd_lookup num_spec_tokens "
        "finish_requests(request_ids, finished_status) grammar_compile_error_reqs "
        "_try_schedule_encoder_inputs(request, num_computed_tokens, num_new_tokens, ...)",
    ),
    Use(
        _REQUEST,
        "num_stale_output_tokens drop_stale_output block_hashes update_block_hashes() cache_salt "
        "spec_token_ids client_index stop_reason",
    ),
    Use("v1.core.kv_cache_manager:KVCacheManager", "evict_blocks(block_ids) get_block_ids"),
    Use(
        _SCHEDULER,
        "add_request(request) waiting policy pause_state current_step max_num_active_reqs "
        "max_num_scheduled_tokens requires_kv_delivery block_size need_mamba_block_aligned_split",
    ),
    Use(_SCHEDULER, "prefill_chunk_alignment", since="0.36"),
    Use("v1.core.sched.output:SchedulerOutput", "num_scheduled_tokens"),
    Use(_REQUEST, "next_decode_eligible_step is_prefill_chunk arrival_time mm_features"),
    Use("v1.core.kv_cache_manager:KVCacheManager", "block_pool num_kv_cache_groups coordinator"),
    Use("v1.outputs:ModelRunnerOutput", "num_nans_in_logits req_ids pooler_output"),
    Use("v1.outputs:ModelRunnerOutput", "prompt_logprobs_dict"),
    Use(
        "distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1",
        "__init__(vllm_config, role, kv_cache_config) build_connector_meta(scheduler_output) "
        "get_num_new_matched_tokens(request, num_computed_tokens) start_load_kv "
        "update_state_after_alloc(request, blocks, num_external_tokens) requires_kv_delivery",
    ),
    *CONNECTOR_CALLS,
    Use(f"{_CONNECTORS}.multi_connector:MultiConnector", "_connectors"),
    Use(_REQUEST, "prompt_token_ids all_token_ids _all_token_ids prompt_embeds num_prompt_tokens"),
    Use("v1.core.sched.output:NewRequestData", "prompt_token_ids prefill_token_ids mm_features"),
)
