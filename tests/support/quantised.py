"""A tiny Llama with quantised weights, in the formats that vLLM runs on a CPU."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

_GROUP = 32
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def _four_bits(weight):
    """Levels from 0 to 15 that stand for -8 to 7, a scale for each group, and what they give."""
    groups = weight.view(len(weight), -1, _GROUP)
    scales = (groups.abs().amax(-1, keepdim=True) / 7).bfloat16().float()
    levels = (groups / scales).round().clamp(-8, 7)
    return (levels.long() + 8).view_as(weight), scales[..., 0], (levels * scales).view_as(weight)


def _packed(levels, order=range(8)):
    """Eight neighbours of a row in each integer."""
    nibbles = levels.reshape(len(levels), -1, 8)[..., order] << torch.arange(0, 32, 4)
    return nibbles.sum(-1).int()


def _compressed_tensors(weight):
    levels, scales, plain = _four_bits(weight)
    parts = {
        "packed": _packed(levels),
        "scale": scales.bfloat16(),
        "shape": torch.tensor(weight.shape),
    }
    return {f"weight_{name}": part for name, part in parts.items()}, plain


def _gptq(weight):
    levels, scales, plain = _four_bits(weight)
    zeros = _packed(torch.full(scales.T.shape, 7))
    groups = torch.arange(weight.shape[1], dtype=torch.int32) // _GROUP
    parts = {"qweight": _packed(levels).T, "qzeros": zeros, "scales": scales.T.half()}
    return parts | {"g_idx": groups}, plain


def _awq(weight):
    levels, scales, plain = _four_bits(weight)
    zeros = _packed(torch.full(scales.T.shape, 8))
    return {
        "qweight": _packed(levels.T, _AWQ_ORDER),
        "qzeros": zeros,
        "scales": scales.T.half(),
    }, plain


def _int8(weight):
    scales = (weight.abs().amax(-1, keepdim=True) / 127).bfloat16().float()
    levels = (weight / scales).round().clamp(-127, 127)
    return {"weight": levels.to(torch.int8), "weight_scale": scales}, levels * scales


def _fp8(weight):
    scales = (weight.abs().amax(-1, keepdim=True) / 448).bfloat16().float()
    levels = (weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": levels, "weight_scale": scales}, levels.float() * scales


def _scheme(layout, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}}
    if inputs:
        group["input_activations"] = {"symmetric": True, "dynamic": True, **inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"all": group},
    }


_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": _GROUP}
_INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
_FP8 = _INT8 | {"type": "float"}
_BY_GROUP = {"bits": 4, "group_size": _GROUP}
FORMATS = {
    "w4a16": (_compressed_tensors, _scheme("pack-quantized", _INT4)),
    "gptq": (_gptq, {"quant_method": "gptq", **_BY_GROUP, "desc_act": False, "sym": True}),
    "awq": (_awq, {"quant_method": "awq", **_BY_GROUP, "zero_point": True, "version": "gemm"}),
    "w8a8": (_int8, _scheme("int-quantized", _INT8, _INT8 | {"strategy": "token"})),
    "fp8": (_fp8, _scheme("float-quantized", _FP8, _FP8 | {"strategy": "token"})),
}


def quantise(model, folder, name="w4a16"):
    """The quantised model, and a plain one with the values that its weights stand for."""
    compress, settings = FORMATS[name]
    packed, plain = (shutil.copytree(model, folder / name) for name in ("packed", "plain"))
    tensors = load_file(plain / "model.safetensors")
    compressed = dict(tensors)
    for key in (key for key in tensors if key.endswith("_proj.weight")):
        parts, tensors[key] = compress(compressed.pop(key))
        compressed |= {key.removesuffix("weight") + n: t.contiguous() for n, t in parts.items()}
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    save_file(compressed, packed / "model.safetensors", {"format": "pt"})
    config = json.loads((plain / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))
    return str(packed), str(plain)
