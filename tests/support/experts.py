"""LoRAs on experts, in the layouts that trainers have saved."""

import json

import peft
import torch
from safetensors.torch import save_file

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def add_expert_loras(zoo):
    """Today's layout, with both matrices and with each alone, and the older one."""
    model_type, both = zoo._base.config.model_type, ["experts.gate_up_proj", "experts.down_proj"]
    router = "router.weight" if model_type == "gpt_oss" else "gate.weight"
    targets = {
        "experts": {"target_modules": ["v_proj"], "target_parameters": [*both, router]},
        "gate-up": {"target_modules": [], "target_parameters": both[:1]},
        "down": {"target_modules": [], "target_parameters": [f"1.mlp.{both[1]}"]},
    }
    if model_type == "qwen3_moe":
        targets["seven"] = {"target_modules": SEVEN}
    for name, options in targets.items():
        zoo.add(name, peft.LoraConfig(r=4, lora_alpha=6, **options))
    if model_type != "gpt_oss":
        zoo.loras["per-expert"] = save_per_expert(zoo, "per-expert")


def save_per_expert(zoo, name):
    """As with Transformers 4, which had a module for each expert. PEFT still loads it."""
    config, noise = zoo._base.config, torch.Generator().manual_seed(0)
    is_mixtral = config.model_type == "mixtral"
    block, names = ("block_sparse_moe", ["w1", "w3", "w2"]) if is_mixtral else ("mlp", SEVEN[4:])
    count, width, inner = zoo._base.model.layers[0].mlp.experts.down_proj.shape
    shapes = {"gate": (count, width)}
    for expert in range(count):
        sizes = zip(names, [(inner, width), (inner, width), (width, inner)], strict=True)
        shapes |= {f"experts.{expert}.{projection}": shape for projection, shape in sizes}
    tensors = {}
    for layer in range(config.num_hidden_layers):
        for module, (outputs, inputs) in shapes.items():
            key = f"base_model.model.model.layers.{layer}.{block}.{module}"
            tensors[f"{key}.lora_A.weight"] = 0.1 * torch.randn(4, inputs, generator=noise)
            tensors[f"{key}.lora_B.weight"] = 0.1 * torch.randn(outputs, 4, generator=noise)
    (folder := zoo.folder / name).mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    fields = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 6}
    fields["target_modules"] = ["gate", *names]
    (folder / "adapter_config.json").write_text(json.dumps(fields))
    return folder
