"""vLLM's routes that we have read. Any other stays closed, since it may ignore adapters."""

from adapter_server.http.roles import Role

_PATHS = {
    Role.GENERATES: """
        /v1/completions /v1/chat/completions /v1/chat/completions/batch /v1/responses /v1/messages
        /invocations /inference/v1/generate /generative_scoring
    """,
    Role.COUNTS: "/tokenize /v1/messages/count_tokens",
    Role.TAKES_MODEL: """
        /detokenize /v1/systemone /v1/decisions /cohere/v2/chat /v1/completions/derender
        /v1/chat/completions/derender
    """,
    Role.BASE_ONLY: """
        /v1/completions/render /v1/chat/completions/render /v1/responses/render /v1/messages/render
        /cohere/v2/chat/render /inference/v1/render_fingerprint
        /v1/models /v1/responses/{response_id} /v1/responses/{response_id}/cancel
        /v1/load_lora_adapter /v1/unload_lora_adapter /abort_requests /inference/v1/abort_requests
        /health /health_generate /ping /ready /readyz /load /version /server_info /tokenizer_info
        /docs /docs/oauth2-redirect /kv_event_sources /start_profile /stop_profile /collective_rpc
        /pause /resume /is_paused /sleep /wake_up /is_sleeping /release_kv_cache_memory
        /reset_prefix_cache /reset_mm_cache /reset_encoder_cache
        /checkpoint/prepare /checkpoint/restore /checkpoint/status
        /fault_tolerance/apply /fault_tolerance/status /scale_elastic_ep /is_scaling_elastic_ep
        /v1/fault_tolerance/apply /v1/fault_tolerance/status
        /init_weight_transfer_engine /shutdown_weight_transfer_engine /start_weight_update
        /start_draft_weight_update /update_weights /finish_weight_update /update_weight_version
        /get_world_size /weight_info /weight_checker
    """,
}
ROUTES = {path: role for role, paths in _PATHS.items() for path in paths.split()}
