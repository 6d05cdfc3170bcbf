"""What the API process patches and uses in vLLM to bound the cost of texts and media."""

from adapter_server.bridge.contract.terms import Patch, Use

_SHARED_LOOP = "If it fails for one request, the loop that serves all requests ends."
_COPIES = "It makes two more copies of each tokenizer, which few calls need."
_FAST = "v1.engine.detokenizer:FastIncrementalDetokenizer"
_STALLS = "While tokens give no text, each step decodes all of them again, and the prompt too."
_CONNECTOR = "multimodal.media.connector:MediaConnector"
_REDIRECTS = "It follows a redirect to any address."
_COMPLETION = "entrypoints.openai.completion.protocol:CompletionRequest"
_CHAT = "entrypoints.openai.chat_completion.protocol:ChatCompletionRequest"
_SCORE_FROM = "It would ignore `score_from`."

DETOKENIZE = Patch("v1.engine.detokenizer:BaseIncrementalDetokenizer.update", _SHARED_LOOP)
DECODE_LOGPROBS = Patch("v1.engine.logprobs:LogprobsProcessor.update_from_output", _SHARED_LOOP)
NEW_STREAM = Patch(f"{_FAST}.__init__(tokenizer, request)", _STALLS)
STREAM_STEP = Patch(f"{_FAST}._protected_step(next_token_id)", _STALLS)
HF_COPIES = Patch("renderers.hf:maybe_make_thread_pool", _COPIES, until="0.34")
BASE_COPIES = Patch("renderers.base:maybe_make_thread_pool", _COPIES, since="0.35")
COMPLETION_PARAMS = Patch(f"{_COMPLETION}.to_sampling_params", _SCORE_FROM)
COMPLETION_BEAMS = Patch(f"{_COMPLETION}.to_beam_search_params", _SCORE_FROM)
CHAT_PARAMS = Patch(f"{_CHAT}.to_sampling_params", _SCORE_FROM)
CHAT_BEAMS = Patch(f"{_CHAT}.to_beam_search_params", _SCORE_FROM)
ECHOED_TOKENS = Patch(
    "entrypoints.openai.completion.serving:OpenAIServingCompletion._create_completion_logprobs"
    "(..., token_ids, top_logprobs, tokenizer)",
    "It decodes each unscored token alone, which breaks characters and shifts later offsets.",
)
SCORING_PROMPTS = Patch(
    "entrypoints.generate.generative_scoring.serving:ServingGenerativeScoring._build_prompts"
    "(request, tokenizer, max_model_len)",
    "It tokenizes on the event loop, and copies the query for any number of items.",
)
MEDIA_DOMAINS = Patch(
    f"{_CONNECTOR}._assert_url_in_allowed_media_domains(url_spec)",
    "Without a list of domains, it fetches any address.",
)
MEDIA_FILES = Patch(f"{_CONNECTOR}._load_file_url", "Its refusal of a file is a 500.")
FETCH = Patch("connections:HTTPConnection.get_response(url, ..., allow_redirects)", _REDIRECTS)
FETCH_ASYNC = Patch(
    "connections:HTTPConnection.get_async_response(url, ..., allow_redirects)", _REDIRECTS
)
MEDIA_THREADS = Patch(
    "multimodal.media.connector:global_thread_pool", "One tenant's images can fill its queue."
)
OPEN_IMAGE = Patch(
    "multimodal.media.image:open_image", "A few kilobytes of images can decode to gigabytes."
)
USES = (
    Use(
        "v1.engine.logprobs:LogprobsProcessor",
        "_verify_tokens(decoded_tokens_list, tokens, context_token_ids)",
    ),
    Use(_FAST, "stream tokenizer skip_special_tokens"),
    Use("tokenizers.hf", "maybe_make_thread_pool(tokenizer, copies)"),
    Use("tokenizers.protocol:TokenizerLike", "max_chars_per_token truncation_side"),
    Use("config:ModelConfig", "renderer_num_workers"),
    Use("v1.engine.output_processor:RequestState", "detokenizer logprobs_processor queue"),
    Use(_CONNECTOR, "allowed_media_domains allowed_local_media_path"),
    Use("envs", "VLLM_MAX_IMAGE_PIXELS"),
)
