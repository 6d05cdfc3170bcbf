"""A tiny Llama with 4-bit weights, in the compressed-tensors format."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

_GROUP = 32
_WEIGHTS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": _GROUP}
_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {"all": {"targets": ["Linear"], "weights": {**_WEIGHTS, "symmetric": True}}},
}


def quantise(model, folder):
    """The quantised model, and a plain one with the values that its weights stand for."""
    packed, plain = (shutil.copytree(model, folder / name) for name in ("packed", "plain"))
    tensors = load_file(plain / "model.safetensors")
    compressed = dict(tensors)
    for key in (key for key in tensors if key.endswith("_proj.weight")):
        shape = compressed.pop(key).shape
        groups = tensors[key].view(shape[0], -1, _GROUP)
        scales = (groups.abs().amax(-1, keepdim=True) / 7).bfloat16().float()
        levels = (groups / scales).round().clamp(-8, 7)
        tensors[key] = (levels * scales).view(shape)
        nibbles = (levels.long() + 8).view(shape[0], -1, 8) << torch.arange(0, 32, 4)
        compressed[f"{key}_packed"] = nibbles.sum(-1).int()
        compressed[f"{key}_scale"] = scales[..., 0].bfloat16()
        compressed[f"{key}_shape"] = torch.tensor(shape)
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    save_file(compressed, packed / "model.safetensors", {"format": "pt"})
    config = json.loads((plain / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps({**config, "quantization_config": _CONFIG}))
    return str(packed), str(plain)
