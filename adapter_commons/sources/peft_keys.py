"""The config keys that the served types have in PEFT 0.22. A newer one may change the answers."""

import json

from adapter_commons.errors import quote_some

_KEYS = """
    alora_invocation_tokens alpha alpha_pattern arrow_config astra_config auto_mapping
    base_model_name_or_path beta1 beta2 bias corda_config cpt_mask cpt_token_ids
    cpt_tokens_type_mask d_initial deltaT encoder_dropout encoder_hidden_size encoder_num_layers
    encoder_reparameterization_type ensure_weight_tying eva_config exclude_modules fan_in_fan_out
    feedforward_modules inference_mode init_ia3_weights init_lora_weights init_r init_weights
    kasa_config layer_replication layers_pattern layers_to_transform loftq_config lora_alpha
    lora_bias lora_dropout lora_ga_config megatron_config megatron_core module_dropout
    modules_to_save monteclora_config num_attention_heads num_frozen_tokens num_layers num_ranks
    num_tasks num_transformer_submodules num_virtual_tokens opt_loss_decay_factor
    opt_projection_epsilon opt_projection_format_epsilon opt_weighted_loss_type orth_reg_weight
    peft_type peft_version prefix_projection projection_prng_key prompt_tuning_init
    prompt_tuning_init_state_dict_path prompt_tuning_init_task prompt_tuning_init_text
    qalora_group_size r rank_dropout rank_pattern revision runtime_config save_projection
    target_modules target_parameters target_r task_type tfinal tinit token_dim token_indices
    tokenizer_kwargs tokenizer_name_or_path total_step trainable_token_indices use_bdlora use_dora
    use_effective_conv2d use_qalora use_rslora velora_config vera_dropout
"""
KNOWN_KEYS = frozenset(_KEYS.split())


def unknown_key_warnings(config_text: str) -> list[str]:
    """A new option is off by default, so only one that is set matters."""
    keys = {key for key, value in json.loads(config_text).items() if value} - KNOWN_KEYS
    unknown = [key for key in keys if not key.startswith("adapter_server_")]
    warning = f"its config sets {quote_some(unknown)}, which this server does not know and ignores"
    return [f"{warning}; compare its answers with `adapter-server verify`"] if unknown else []
