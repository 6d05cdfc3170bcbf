"""The config keys that the served types have in PEFT 0.22. A newer one may change the answers."""

import json
import re

from adapter_commons.errors import AdapterError, quote, quote_some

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
_KNOWN_RELEASE = (0, 22, 0)
# Trainers note these in the config. They change nothing at inference.
_NOTES = re.compile(r"_|adapter_server_|unsloth|swift_|axolotl|lorap(lus)?_|lora_dtype$")


def unknown_key_warnings(config_text: str) -> list[str]:
    """A new option is off by default, so only one that is set matters.

    A newer PEFT may act on it, so then it is refused. The releases known here ignore it.
    """
    config = json.loads(config_text)
    unknown = [k for k, v in config.items() if v and k not in KNOWN_KEYS and not _NOTES.match(k)]
    if not unknown:
        return []
    sets = f"its config sets {quote_some(unknown)}, which this server does not know"
    version = str(config.get("peft_version"))
    release = re.match(r"(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", version)
    if release and tuple(map(int, release.groups("0"))) > _KNOWN_RELEASE:
        raise AdapterError(
            f"{sets} and PEFT {quote(version)} may act on; merge it with that PEFT's "
            "merge_and_unload and serve the result. If the option only affects training, remove "
            "it from the config, and compare the answers with `adapter-server verify`"
        )
    return [f"{sets} and ignores; compare its answers with `adapter-server verify`"]
