"""What the workers patch and use in vLLM. `cpu.py` has what only a CPU needs."""

from adapter_server.bridge.contract.terms import Patch, Use

_V1, _LAST_V1 = "v1.worker.gpu_model_runner:GPUModelRunner", "0.33"
_V1_BATCH = "v1.worker.gpu_input_batch:InputBatch"
_V2 = "v1.worker.gpu.model_runner:GPUModelRunner"
_SCORER = "v1.worker.gpu.sample.prompt_logprob:PromptLogprobsWorker"
_LORAS = "lora.model_manager:LoRAModelManager"
_LORA_LAYER = "lora.layers.base_linear:BaseLinearLayerWithLoRA"
_ATTENTION = "model_executor.layers.attention:Attention"
_GROUP = "distributed.parallel_state:GroupCoordinator"
_EDIT = "Adapters edit the step's embeddings here, outside the compiled and captured model."
_SCORE = "An adapter of the head must know which rows are being scored."
_OVERFLOW = "vLLM's count of NaNs misses some overflows, and blames wrongly under speculation."
_PENALTY = "A position that came as an embedding has the id 0, which a penalty would count."
_LOGPROBS = "A whole batch gets either top logprobs or those of `logprob_token_ids`."
_LOCKSTEP = "A rank that has failed must not leave the others waiting."
_SCALE = "DoRA, IA3, and saved biases and norms scale and shift each token's row here."
_ENCODE = "An adapter that has trained the vision tower gets a run of it for its own images."
_MOE = "model_executor.layers.fused_moe"
_NO_EXPERTS = "With any LoRA, experts get slow kernels and large slots, and a CPU has neither."
_MAMBA = "model_executor.layers.mamba.mamba_mixer"

V2_EMBED = Patch(
    "v1.worker.gpu.model_states.default:DefaultModelState.prepare_inputs_embeds"
    "(scheduled_encoder_inputs, input_batch, req_states)",
    _EDIT,
)
V2_ENCODE = Patch(
    "v1.worker.gpu.model_states.interface:ModelState.execute_mm_encoder(scheduled_encoder_inputs)",
    _ENCODE,
)
V2_SCORE = Patch(f"{_SCORER}.compute_prompt_logprobs(logits_fn, hidden_states, ...)", _SCORE)
V2_SCORE_IDS = Patch(
    f"{_SCORER}.compute_prompt_token_id_logprobs(logits_fn, hidden_states, ...)", _SCORE
)
V2_SAMPLE = Patch(f"{_V2}.sample(hidden_states, input_batch, grammar_output)", _OVERFLOW)
V2_ADD = Patch(f"{_V2}.add_requests(scheduler_output)", _PENALTY)

V1_EMBED = Patch(f"{_V1}._preprocess(scheduler_output, ...)", _EDIT, until=_LAST_V1)
V1_ENCODE = Patch(f"{_V1}._execute_mm_encoder(scheduler_output)", _ENCODE, until=_LAST_V1)
V1_SCORE = Patch(
    f"{_V1}._get_prompt_logprobs_dict(hidden_states, num_scheduled_tokens)",
    f"{_SCORE} And for a prefix's tokens, vLLM returns rows that it never wrote. It also "
    "scores the rows before `score_from`.",
    until=_LAST_V1,
)
V1_SAMPLE_TOKENS = Patch(f"{_V1}.sample_tokens(grammar_output)", _OVERFLOW, until=_LAST_V1)
V1_BOOKS = Patch(f"{_V1}._bookkeeping_sync", _OVERFLOW, until=_LAST_V1)
V1_PROMPT_IDS = Patch(f"{_V1_BATCH}._make_prompt_token_ids_cpu_tensor()", _PENALTY, until=_LAST_V1)
V1_CLEAR = Patch(
    f"{_V1}._zero_block_ids(block_ids)", "A CPU skips layers with a sliding window.", until=_LAST_V1
)
V1_SAMPLE = Patch(f"{_V1}._sample(logits, spec_decode_metadata)", _LOGPROBS, until=_LAST_V1)
V1_GATHER = Patch(
    "v1.sample.sampler:Sampler.gather_logprobs(logprobs, ...)", _LOGPROBS, until=_LAST_V1
)
V1_RANK = Patch(
    "v1.sample.sampler:batched_count_greater_than(x, values)",
    "It is compiled inside a step, which on a CPU holds every request up for seconds.",
    until=_LAST_V1,
)
V1_CONSTRAIN = Patch(
    "v1.sample.rejection_sampler:apply_sampling_constraints(logits, ...)",
    "`top_k` kills the engine in a step that has no draft.",
    until=_LAST_V1,
)
V1_EXPAND = Patch(
    "v1.sample.rejection_sampler:expand_batch_to_tokens"
    "(x, cu_num_tokens, num_tokens, replace_from, replace_to)",
    "The CPU kernel fills a copy, so that drafts get a temperature of stray memory.",
    until=_LAST_V1,
)

LATE_OUTPUT = Patch(
    "v1.outputs:AsyncModelRunnerOutput.get_output()",
    "Embedders' vectors join a step's output here.",
)
LOGITS = Patch(
    "model_executor.models.interfaces_base:VllmModelForTextGeneration.compute_logits",
    "Overflows are found here, and each request is kept to its own token ids.",
)
PROJECT = Patch(
    "model_executor.layers.logits_processor:LogitsProcessor._get_logits(hidden_states, ...)",
    "Adapters of the head edit the logits here, before soft caps and scales.",
)
EMBED = Patch(
    "model_executor.models.interfaces_base:VllmModel.embed_input_ids(input_ids)",
    "An added token has no row in the base model's table.",
)
LOOK_UP = Patch(
    "model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding.forward(input_)",
    "An added token has no row in a draft model's table.",
)
SAME_VOCABULARY = Patch(
    "config:SpeculativeConfig.verify_equal_vocab_size_if_draft_model()",
    "The engine's vocabulary has room for added tokens, and a draft model's has none.",
)
FORWARD = Patch(
    "model_executor.models.gemma3n:Gemma3nForCausalLM.forward(..., per_layer_inputs)",
    "With input embeddings, Gemma 3n and Gemma 4 leave out their per-layer embeddings.",
)
MIX_LAYER_INPUTS = Patch(
    "model_executor.models.gemma3n:Gemma3nSelfDecoder.get_per_layer_inputs"
    "(hidden_states_0, per_layer_inputs)",
    "The rows of a request with a soft prompt have no per-layer embeddings.",
)
SCALE_LINEAR = Patch(f"{_LORA_LAYER}.apply(x, bias)", _SCALE)
SCALE_NORM = Patch("model_executor.layers.layernorm:RMSNorm.forward", _SCALE)
WRAP_MODEL = Patch(
    f"{_V2}.load_lora_model(model, ...)",
    "vLLM's LoRA wrapper of `lm_head` kills the engine on prompt logprobs, so it is left out.",
)
ACTIVATE = Patch(f"{_LORAS}.activate_adapter(lora_id)", "Slot misses are counted here.")
MAP_TOKENS = Patch(
    f"{_LORAS}.set_adapter_mapping(mapping)",
    "It waits for the GPU whenever the batch's shape changes, even if no request has a LoRA.",
)
READ_LORA = Patch(
    "lora.worker_manager:WorkerLoRAManager._load_adapter(lora_request)",
    "A stored LoRA has PEFT's names and order of rows, and more than vLLM's reader takes.",
)
EXPERTS_CONFIG = Patch(f"{_MOE}.layer:FusedMoEConfig", _NO_EXPERTS)
FIND_KERNELS = Patch(f"{_LORAS}._get_punica_wrapper(module_name)", _NO_EXPERTS)
IMAGE_POSITIONS = Patch(
    "model_executor.models.interfaces:SupportsMRoPE.get_mrope_input_positions"
    "(input_tokens, mm_features)",
    "Behind a soft prompt, PEFT counts an image's positions as those of a text.",
)
LOAD_WEIGHTS = Patch(
    "model_executor.models.llama:LlamaForCausalLM.load_weights(weights)",
    "Any model's loader may pass over a tensor, such as a bias that its layer lacks, in silence. "
    "Gemma 3's does not know the names under which Transformers now saves its vision tower.",
)
BUILD_MAMBA_2 = Patch(
    "model_executor.models.mamba2:Mamba2Model.__init__",
    "It asserts that LoRA is off, though hybrid models adapt the same layers.",
)
RUN_MAMBA_2 = Patch(
    f"{_MAMBA}2:MambaMixer2.conv_ssm_forward(projected_states, output)",
    "It ignores the limits of the time step.",
)
NORM_GROUPS = Patch(f"{_MAMBA}2:Mixer2RMSNormGated.n_groups", "Transformers may have no groups.")
SCALE_ATTENTION = Patch(
    "v1.attention.backends.flash_attn:FlashAttentionImpl.scale",
    "vLLM's GPT-2 knows only the usual scale.",
)
BLOOM_GELU = Patch(
    "model_executor.models.bloom:BloomMLP.gelu_impl", "Bloom was trained with the tanh form."
)
ATTEND = Patch(f"{_ATTENTION}.forward(query, key, value, ...)", "Activations use no KV cache.")
RECORD = Patch(
    "v1.attention.backend:AttentionImpl.forward(layer, query, key, value, ...)",
    "The self-check makes a prefix of real keys and values. On a CPU, images cannot look ahead.",
)
ALL_REDUCE = Patch(f"{_GROUP}.all_reduce", _LOCKSTEP)
ALL_GATHER = Patch(f"{_GROUP}.all_gather", _LOCKSTEP)

USES = (
    Use(
        "v1.worker.gpu_worker:Worker",
        "load_model compile_or_warm_up_model() execute_model(scheduler_output) "
        "sample_tokens(grammar_output) add_lora(lora_request) remove_lora(lora_id) "
        "get_draft_model()",
    ),
    Use(
        "v1.core.sched.output:SchedulerOutput",
        "finished_req_ids scheduled_new_reqs scheduled_spec_decode_tokens scheduled_encoder_inputs",
    ),
    Use("v1.core.sched.output:NewRequestData", "sampling_params lora_request prompt_is_token_ids"),
    Use("v1.core.sched.output:NewRequestData", "mm_features prompt_token_ids"),
    Use("multimodal.inputs:PlaceholderRange", "offset length is_embed extract_embeds_range()"),
    Use("config:ModelConfig", "is_mm_prefix_lm uses_mrope enable_prompt_embeds model_arch_config"),
    Use(
        f"{_MOE}.config:FusedMoEConfig",
        "is_lora_enabled hidden_dim_unpadded intermediate_size_per_partition_unpadded num_experts "
        "is_act_and_mul tp_size tp_rank ep_size",
    ),
    Use(f"{_MOE}.runner.moe_runner:MoERunner", "gate shared_expert_gate _fse_fuse_gate"),
    Use("lora.layers.fused_moe:FusedMoEWithLoRA", "set_lora use_ep ep_rank local_num_experts"),
    Use(
        "lora.lora_weights:PackedLoRALayerWeights",
        "__init__(module_name, rank, lora_alphas, lora_a, lora_b, ...)",
    ),
    Use("model_executor.models.falcon:FalconAttention", "query_key_value total_num_kv_heads"),
    Use("model_executor.models.gemma3n:Gemma3nSelfDecoder", "get_per_layer_input_embeddings"),
    Use("model_executor.models.gemma4:Gemma4SelfDecoderLayers", "get_per_layer_inputs(input_ids)"),
    Use("model_executor.models.gemma4_mm:Gemma4ForConditionalGeneration", "per_layer_embeddings"),
    Use("model_executor.models.bloom:BloomModel", "_repack_qkv"),
    Use("model_executor.models.llama4:Llama4ForCausalLM", "permute_qk_weight_for_rotary"),
    Use(_V2, "req_states uses_inputs_embeds model_state prompt_logprobs_worker"),
    Use(_V2, "execute_model_state"),
    Use("v1.worker.gpu.model_runner:ExecuteModelState", "hidden_states"),
    Use("v1.worker.gpu_model_runner:ExecuteModelState", "hidden_states", until=_LAST_V1),
    Use(
        "v1.worker.gpu.input_batch:InputBatch",
        "req_ids num_computed_tokens_np query_start_loc_np cu_num_logits logits_indices",
    ),
    Use("v1.worker.gpu.sample.penalties:PenaltiesState", "prompt_bin_mask"),
    Use("v1.worker.gpu.sample.output:SamplerOutput", "num_nans"),
    Use(_V1, "discard_request_mask query_start_loc execute_model_state", until=_LAST_V1),
    Use(_V1, "num_prompt_logprobs speculative_config is_pooling_model", until=_LAST_V1),
    Use(_V1_BATCH, "generators num_computed_tokens_cpu is_token_ids_tensor", until=_LAST_V1),
    Use("model_executor.models.interfaces:SupportsLoRA", "embedding_modules"),
    Use(_LORAS, "lora_index_to_id lora_slots modules packed_modules get_adapter _last_mapping"),
    Use(_LORA_LAYER, "set_mapping slice_lora_a slice_lora_b lora_a_stacked output_slices"),
    Use("lora.lora_model:LoRAModel", "from_lora_tensors(lora_model_id, tensors, peft_helper, ...)"),
    Use(_ATTENTION, "impl sliding_window kv_cache kv_sharing_target_layer_name head_size_v"),
    Use(
        "v1.attention.backends.flash_attn:FlashAttentionImpl",
        "do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)",
    ),
    Use("distributed.kv_transfer.kv_connector.v1.multi_connector:MultiConnector", "_connectors"),
    Use("forward_context", "set_forward_context(attn_metadata, vllm_config, ..., skip_compiled)"),
)
