"""Writes a PEFT adapter as MLX-LM would have saved it, for tests that run without MLX."""

import json

from safetensors.torch import save_file

from tests.support.folders import tensors_of

_NAMES = {"lora_A.weight": "lora_a", "lora_B.weight": "lora_b", "lora_magnitude_vector": "m"}
_NAMES |= {"lora_embedding_A": "lora_a", "lora_embedding_B": "lora_b"}


def save_as_mlx(source, folder):
    """With a numbered checkpoint that has other weights."""
    config = json.loads((source / "adapter_config.json").read_text())
    tensors = {
        key.removeprefix("base_model.model.").removesuffix(end) + name: tensor.t().contiguous()
        for key, tensor in tensors_of(source).items()
        for end, name in _NAMES.items()
        if key.endswith(end)
    }
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapters.safetensors")
    earlier = {key: tensor / 2 for key, tensor in tensors.items()}
    save_file(earlier, folder / "0000100_adapters.safetensors")
    parameters = {"rank": config["r"], "scale": config["lora_alpha"] / config["r"], "dropout": 0.0}
    arguments = {"model": config["base_model_name_or_path"], "num_layers": 16, "iters": 200}
    arguments |= {"fine_tune_type": "dora" if config["use_dora"] else "lora"}
    (folder / "adapter_config.json").write_text(
        json.dumps(arguments | {"lora_parameters": parameters})
    )
    return folder
