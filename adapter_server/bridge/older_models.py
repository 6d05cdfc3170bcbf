"""The models whose vLLM classes can take LoRA, but do not say so."""

# With the layer that holds queries, keys and values, which PEFT adapts as one.
FUSED_ATTENTION = {
    "GPT2LMHeadModel": "c_attn",
    "FalconForCausalLM": "query_key_value",
    "BloomForCausalLM": "query_key_value",
}
