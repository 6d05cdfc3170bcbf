"""What the API process patches and uses in vLLM."""

from adapter_server.bridge.contract.terms import Patch, Use

_MODELS = "entrypoints.openai.models.serving:OpenAIServingModels"
_CHAT = "entrypoints.openai.chat_completion.serving:OpenAIServingChat"
_RESPONSES = "entrypoints.openai.responses.serving:OpenAIServingResponses"
_ONLINE, _HF = "renderers.online_renderer:OnlineRenderer", "renderers.hf:HfRenderer"
_SYSTEM_ONE = "entrypoints.generate.structured_decisions"
_DECISIONS = "entrypoints.openai.decisions"
_OWN_TEMPLATE = "The labels' tokens depend on the template, and vLLM finds them only for its own."
_STRATEGY = "context read _generation_prompt() _render(read_request, messages) _read_request"

ENGINE_PROCESS = Patch("v1.engine.utils:get_mp_context()", "The engine has imported vLLM ahead.")
WORKER_PROCESS = Patch("v1.executor.multiproc_executor:get_mp_context()", "So has a CPU's worker.")
LORA_TABLE = Patch(
    f"{_MODELS}.lora_requests", "Routes look `model` up here, and must get a ticket."
)
RENDER_CHAT = Patch(
    f"{_ONLINE}.preprocess_chat(request, messages, ..., tool_dicts)",
    "An adapter has its own template, a shorter context and a turn to wait for.",
)
RENDER_TEXT = Patch(f"{_ONLINE}.preprocess_cmpl(request, prompts, ...)", "As for chats.")
COUNTING_RENDERER = Patch(
    "entrypoints.serve.tokenize.serving:ServingTokenization.online_renderer",
    "Counting tokens needs an adapter's template, but neither its weights nor a context limit.",
)
RENDER_MESSAGES = Patch(
    f"{_HF}.render_messages_async(messages, params)", "Users' templates run in a sandbox."
)
APPLY_TEMPLATE = Patch(f"{_HF}._apply_chat_template_async", "The sandbox renders the text.")
RENDER_TIMEOUT = Patch(
    f"{_HF}._render_with_timeout(coro)", "vLLM's limit would count the wait for the sandbox."
)
BEAM_SEARCH = Patch(
    f"{_CHAT}.beam_search(..., prompt, params)",
    "It ignores virtual tokens when it counts its steps, and draws a token without the seed.",
)
SYSTEM_ONE = Patch(
    f"{_SYSTEM_ONE}.serving:ServingStructuredDecisions.create_decision", _OWN_TEMPLATE
)
DECISIONS = Patch(
    f"{_DECISIONS}.serving:OpenAIServingDecisions.create_decisions", _OWN_TEMPLATE, since="0.33"
)
RESPONSES_STREAM = Patch(
    f"{_RESPONSES}.responses_stream_generator(request, sampling_params, result_generator, ...)",
    "After a refusal it drops the connection. It also drops the logprobs of tokens without text.",
)
WHOLE_RESPONSE = Patch(
    f"{_RESPONSES}.responses_full_generator(request, sampling_params, result_generator, context, "
    "...)",
    "It calls an answer that a pause has cut completed.",
)
MESSAGES_STREAM = Patch(
    "entrypoints.anthropic.serving:AnthropicServingMessages.message_stream_converter(generator)",
    "After a refusal it reports that it cannot parse its own error.",
)
EARLIER_REPLY = Patch(
    "entrypoints.openai.responses.utils:_construct_message_from_response_item(item, ...)",
    "Of an assistant's message it reads only the first part, and fails if that is a refusal.",
)
LORA_METRIC = Patch(
    "v1.metrics.loggers:PrometheusStatLogger.gauge_lora_info",
    "`vllm:lora_requests_info` lists digests, in a series for every set that ever ran together.",
)
QUEUE_METRIC = Patch(
    "v1.metrics.loggers:PrometheusStatLogger.gauge_scheduler_waiting",
    "It misses the requests that wait for their adapter, so a full replica would look idle.",
)
NEW_SEQUENCE = Patch(
    "v1.engine.output_processor:OutputProcessor.add_request(request, ...)",
    "An aborted request gives no output, so its tokens are counted where they arrive.",
)
SEQUENCE_STATS = Patch(
    "v1.engine.output_processor:RequestState.stats",
    "The queue time misses the wait for a slot, so a full replica would look quick.",
)
_RECEIPT = "A reply's id must lead to the versions that wrote it, for feedback."
REQUEST_ID = Patch(
    "entrypoints.serve.engine.serving:BaseServing._base_request_id(raw_request, default)", _RECEIPT
)
NEW_RESPONSE = Patch(f"{_RESPONSES}.create_responses(request, ...)", _RECEIPT)
_SHARED = "Any caller who knows a response's id could read or cancel it."
STORED_RESPONSES = Patch(f"{_RESPONSES}.response_store", _SHARED)
STORED_MESSAGES = Patch(f"{_RESPONSES}.msg_store", _SHARED)
STORED_EVENTS = Patch(f"{_RESPONSES}.event_store", _SHARED)
BACKGROUND_TASKS = Patch(f"{_RESPONSES}.background_tasks", _SHARED)
GRAMMAR_CHECK = Patch(
    "v1.engine.input_processor:InputProcessor.structured_outputs_config",
    "With this setting, vLLM parses each grammar on the event loop.",
)

_OWN = "An adapter may have its own tokenizer, vocabulary and generation settings."
_NO_TOKENS = "A parser stops the start if only an adapter's tokenizer has its tokens."
RENDERER = Patch(f"{_CHAT}.renderer", _OWN)
MODEL_CONFIG = Patch(f"{_CHAT}.model_config", _OWN)
SAMPLING_DEFAULTS = Patch(f"{_CHAT}.default_sampling_params", _OWN)
CHAT_PARSER = Patch(f"{_CHAT}.parser_cls", _OWN)
PARSER = Patch(f"{_ONLINE}.parser", _OWN)
INPUT_PROCESSOR = Patch("v1.engine.async_llm:AsyncLLM.input_processor", _OWN)
DETOKENIZER = Patch("v1.engine.output_processor:OutputProcessor.tokenizer", _OWN)
GENERATION_CONFIG = Patch("config:ModelConfig.try_get_generation_config()", _OWN)
_PARAMS = "sampling_params:SamplingParams"
BANNED_SEQUENCES = Patch(f"{_PARAMS}._bad_words_token_ids", "An adapter bans ids, and not texts.")
ALL_STOP_TOKENS = Patch(f"{_PARAMS}._all_stop_token_ids", "An adapter adds stop tokens.")
TEMPERATURE_LIMIT = Patch(
    f"{_PARAMS}._verify_args()", "Every process refuses an adapter's temperature if it is over 2."
)
RENDER_THREADS = Patch(
    "renderers.base:_SwappableExecutor.submit", "Its jobs must know which request they are for."
)
TAKES_LORA = Patch(
    "config:ModelConfig._model_info", "It refuses LoRA on GPT-2, Falcon and Bloom.", since="0.33"
)
SENTENCE_SETTINGS = Patch(
    "config:ModelConfig._get_encoder_config()",
    "It ends the context at an embedder's `max_seq_length`, and an adapter may have a longer one.",
)
IMAGE_KEY = Patch(
    "v1.engine.input_processor:InputProcessor._get_mm_identifier(mm_hash, lora_request)",
    "An image is encoded once for each key, and a trained tower encodes it otherwise.",
)
IMAGE_CACHE = Patch(
    "multimodal.cache.factories:_get_cache_type(vllm_config)",
    "An image goes to the engine only with its first request, which may wait or be refused here.",
)
CHOOSE_PARSER = Patch("parser.parser_manager:ParserManager.get_parser(..., tokenizer)", _NO_TOKENS)
THINKING_TOKENS = Patch("config.reasoning:ReasoningConfig.initialize_token_ids", _NO_TOKENS)
DEFAULT_TEMPLATE = Use(_ONLINE, "preprocess_chat(..., default_template)", until="0.35")
USES = (
    Use("entrypoints.openai.responses.context:SimpleContext", "last_output final_output"),
    Use(_HF, "__init__(config, tokenizer) tokenizer model_config _executor"),
    Use(_HF, "mm_request_policy fingerprint_settings", since="0.36"),
    Use("v1.engine.input_processor:InputProcessor", "generation_config_fields renderer"),
    Use("config:ModelConfig", "model_arch_config multimodal_config get_diff_sampling_param()"),
    Use("inputs.llm:MultiModalDataBuiltins", "image video audio"),
    Use(_HF, "chat_template_config", since="0.36"),
    Use(_HF, "render_cmpl_async(..., skip_mm_cache) render_chat_async(..., skip_mm_cache)"),
    Use("logger", "_print_warning_once"),
    Use("platforms.interface:Platform", "log_warnings"),
    Use("renderers.hf", "_iter_nodes_assign_content_item(root)"),
    Use(_MODELS, "show_available_models()"),
    Use(f"{_SYSTEM_ONE}.strategies:NextTokenStrategy", _STRATEGY, until="0.32"),
    Use(f"{_DECISIONS}.strategies:NextTokenStrategy", _STRATEGY, since="0.33"),
    Use("entrypoints.launchers.app", "build_app(args, supported_tasks, model_config)"),
    Use("entrypoints.launchers.launcher", "serve_http(app, sock, ...) setup_server"),
    Use("engine.arg_utils:AsyncEngineArgs", "create_engine_config create_model_config"),
    Use("config:SchedulerConfig", "scheduler_cls get_scheduler_cls()"),
    Use(
        "v1.engine.async_llm:AsyncLLM",
        "generate(prompt, sampling_params, request_id, ..., lora_request, data_parallel_rank, "
        "trace_headers) "
        "collective_rpc(method, ..., args) add_lora remove_lora sleep(level, mode, ...) wake_up "
        "pause_generation(..., mode, clear_cache) resume_generation() is_sleeping()",
    ),
    Use(
        "v1.engine.output_processor:OutputProcessor", "request_states get_num_unfinished_requests()"
    ),
    Use("v1.engine.output_processor:RequestState", "detokenizer"),
    Use(
        "v1.metrics.stats:RequestStateStats",
        "queued_ts scheduled_ts first_token_ts last_token_ts first_token_latency "
        "num_generation_tokens",
    ),
    Use("v1.engine.detokenizer:IncrementalDetokenizer", "num_output_tokens()"),
    Use(
        "parser.abstract_parser:DelegatingParser",
        "reasoning_parser reasoning_parser_cls parse set_prompt_token_ids(prompt_token_ids) "
        "parse_delta(..., prompt_token_ids) extract_reasoning(model_output, request) "
        "is_reasoning_end(input_ids) count_reasoning_tokens(token_ids)",
    ),
    Use("platforms.interface", "in_wsl()"),
    Use("utils.platform_utils", "cuda_is_initialized()"),
    Use("v1.engine.utils:CoreEngineProcManager", "processes"),
    Use(
        "sampling_params:SamplingParams",
        "verify(model_config, speculative_config, structured_outputs_config, tokenizer) "
        "extra_args skip_reading_prefix_cache routed_experts_prompt_start prompt_logprob_start "
        "output_text_buffer_length update_from_tokenizer(tokenizer)",
    ),
    Use("outputs:RequestOutput", "num_cached_tokens num_cache_creation_tokens"),
)
