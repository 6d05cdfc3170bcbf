"""One adapter of each type and option that is served or converted, saved by real PEFT."""

import peft
import torch

from tests.support.zoo import Zoo

_ATTENTION = ["q_proj", "k_proj", "v_proj", "down_proj"]


def add_prompt_types(zoo):
    ids = list(range(20, 32))
    masks = {"cpt_mask": [1] * 12, "cpt_tokens_type_mask": [1, 2, 3, 4] * 3}
    cpt = peft.CPTConfig(task_type="CAUSAL_LM", cpt_token_ids=ids, **masks)
    zoo.add("cpt", cpt)
    tasks = {"num_virtual_tokens": 9, "num_tasks": 3, "num_ranks": 2}
    zoo.add("multitask", peft.MultitaskPromptTuningConfig(**tasks), noise=0.3, task=2)
    zoo.add("scaled", peft.PromptTuningConfig(num_virtual_tokens=7), scale=0.125)
    zoo.add_prefix("prefix", 45)
    zoo.add_prefix("one-token", 1)
    zoo.add_prefix("projected", 32, prefix_projection=True, encoder_hidden_size=16)
    zoo.add("cartridge", peft.CartridgeConfig(num_virtual_tokens=150, num_frozen_tokens=1))


def add_lora_types(zoo):
    def lora(name, **options):
        options = {"r": 4, "lora_alpha": 6, "target_modules": _ATTENTION, **options}
        zoo.add(name, peft.LoraConfig(**options), noise=0.05)

    lora("rank-64", r=64, lora_alpha=16, target_modules="all-linear")
    lora("one-layer", layers_to_transform=1, exclude_modules=["k_proj"])
    lora("named-layers", layers_to_transform=[0], layers_pattern="layers")
    lora("regex", target_modules=r".*\.1\..*(q|up)_proj")
    lora("embedding", target_modules=["embed_tokens"])
    lora("head", target_modules=["lm_head", "q_proj"], rank_pattern={"lm_head": 7})
    tied = peft.LoraConfig(target_modules=["embed_tokens", "q_proj"], ensure_weight_tying=True)
    zoo.add("tied", tied, before_saving=_tie)
    lora("pissa", init_lora_weights="pissa", rank_pattern={"v_proj": 2})
    lora("olora", init_lora_weights="olora", use_rslora=True)
    lora("tokens", trainable_token_indices=list(range(250, 10, -7)))
    lora("head-tokens", trainable_token_indices={"lm_head": [40, 3], "embed_tokens": [77]})
    zoo.add("only-tokens", peft.TrainableTokensConfig(token_indices=list(range(10, 250, 4))))
    adalora = {"init_r": 6, "target_r": 2, "total_step": 10, "target_modules": _ATTENTION}
    zoo.add("adalora", peft.AdaLoraConfig(**adalora), noise=0.2)
    zoo.add("pruned", peft.AdaLoraConfig(**adalora), noise=0.2, before_saving=_prune)
    loha = {"r": 3, "alpha": 5, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"v_proj": 9}}
    zoo.add("loha", peft.LoHaConfig(target_modules=_ATTENTION, **loha), noise=0.2)
    vera = {"r": 16, "target_modules": _ATTENTION, "projection_prng_key": 5}
    zoo.add("vera", peft.VeraConfig(**vera), noise=0.3)
    zoo.add("vera-seed", peft.VeraConfig(save_projection=False, **vera), noise=0.3)


def zoo_of_every_type(model, folder):
    zoo = Zoo(model, folder)
    add_prompt_types(zoo)
    add_lora_types(zoo)
    return zoo


def _tie(model):
    """The noise has parted the factors that PEFT shares on a model with a tied head."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if hasattr(head, "lora_A"):
        head.lora_A["default"].weight.data = embedding.lora_embedding_B["default"].T.clone()
        head.lora_B["default"].weight.data = embedding.lora_embedding_A["default"].T.clone()


def _prune(model):
    """As AdaLoRA's allocator leaves it at the end of training: some modules keep nothing."""
    masks = [[True, False, True, False, False, True], [False] * 6, [True] * 6]
    pattern = {}
    for name, weight in model.base_model.model.named_parameters():
        if "lora_E" in name:
            pattern[name] = masks[len(pattern) % 3]
            weight.data.mul_(torch.tensor(pattern[name])[:, None])
    model.peft_config["default"].rank_pattern = pattern
