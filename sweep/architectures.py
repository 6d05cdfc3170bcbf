"""The causal architectures that both vLLM and Transformers have, each with a plain config."""

import json
from functools import cache
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm.model_executor.models import ModelRegistry

from adapter_server.proof import shrinking
from adapter_server.proof.shrinking import Settings

_WINDOWED = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_CONVOLVED = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_SIGMOID = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
# As in Gemma 3n and the small Gemma 4 models, whose defaults have embeddings for each layer.
_SHARING = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SHARING |= {"num_kv_shared_layers": 2}
# Where Transformers' defaults make no model, or lack a key or a layer of the published ones.
_AS_PUBLISHED: dict[str, Settings] = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "axk1": _SIGMOID,
    "deepseek_v3": _SIGMOID | {"first_k_dense_replace": 1},
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": {"topk_method": "noaux_tc", "first_k_dense_replace": 1},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 1536}
    | {"qk_norm": True, "route_norm": True},
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True}
    | {"zero_expert_type": "identity"},
    "minimax_m2": {"scoring_func": "sigmoid", "use_routing_bias": True, "rotary_dim": 64},
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
    | {"indexer_budget": 2048, "indexer_compress_ratio": 4, "output_gate_type": "silu"},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 500000.0},
        "ffn_config": {"moe_num_experts": 16, "moe_top_k": 4, "moe_normalize_expert_weights": 1.0},
    },
    "deepseek_v2": {"num_experts_per_tok": 6, "moe_intermediate_size": 1408, "n_group": 1}
    | {"topk_group": 1, "first_k_dense_replace": 1},
    "falcon_h1": {"mamba_n_heads": 16, "mamba_d_head": 64},
    "gemma3_text": _WINDOWED,
    "gemma3n_text": _SHARING | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARING,
    "gemma4_unified_text": _WINDOWED,
    "granitemoehybrid": _LINEAR | {"mamba_n_heads": 16},
    "hrm_text": {"num_hidden_layers": 2, "H_cycles": 2, "L_cycles": 1},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 16, "moe_topk": 2},
    "inkling_text": {"swa_num_key_value_heads": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "laguna": _WINDOWED,
    "lfm2": _CONVOLVED | {"hidden_size": 256, "conv_dim": 256, "block_dim": 256},
    "lfm2_moe": _CONVOLVED,
    "mamba2": {"hidden_size": 256, "num_heads": 8},
    "mellum": _WINDOWED,
    "mimo_v2_flash": {"num_attention_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"layers_block_type": ["linear_attention", "mlp", "full_attention"]},
    "olmo_hybrid": _LINEAR,
    "qwen3_5_moe_text": _LINEAR,
    "qwen3_5_text": _LINEAR,
    "qwen3_next": _LINEAR,
    "zamba2": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]}
    | {"hidden_size": 256, "n_mamba_heads": 8, "num_key_value_heads": 4},
}
_HEADS = 4
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
_TOWERS = {"Gemma3ForConditionalGeneration": _TOWER}


@cache
def architectures() -> dict[str, str]:
    """The name of each one's class, by its `model_type`."""
    served = set(ModelRegistry.get_supported_archs())
    shared = sorted(served.intersection(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()))
    return {getattr(transformers, name).config_class.model_type: name for name in shared}


def settings_of(architecture: str, turned: Settings) -> Settings:
    """The `config.json` that Transformers saves. Few heads keep the sweep quick."""
    config_class = getattr(transformers, architecture).config_class
    # vLLM renames a config class when it reads another model with it.
    config_class.model_type = next(k for k, name in architectures().items() if name == architecture)
    text = config_class().get_text_config()
    options = _few_heads(text) | _AS_PUBLISHED.get(text.model_type, {}) | turned
    options = json.loads(json.dumps(options))
    if type(text) is not config_class:
        tied = {key: turned[key] for key in turned.keys() & {"tie_word_embeddings"}}
        options = {"text_config": options, "vision_config": _TOWERS.get(architecture, {}), **tied}
    return dict(config_class(architectures=[architecture], **options).to_diff_dict())


def _few_heads(config: Any) -> Settings:
    known = config.to_dict()
    options: Settings = {key: _HEADS for key in shrinking.QUERY_HEADS if key in known}
    if options:
        keys = _HEADS if "kv_lora_rank" in known else _HEADS // 2
        options |= {key: keys for key in ("num_key_value_heads",) if known.get(key, 1) != 1}
        width = max(config.hidden_size // config.num_attention_heads, 64) * _HEADS
        if "kv_lora_rank" in known or known.get("head_dim") not in (None, width // _HEADS):
            width = 320 if known.get("head_dim") == 64 else 256
        widths = (*shrinking.HIDDEN, "word_embed_proj_dim")
        options |= {key: width for key in widths if key in known}
    # So that the context reaches beyond every window.
    if 0 < known.get("max_position_embeddings", 0) < 32768:
        options["max_position_embeddings"] = 32768
    return options
