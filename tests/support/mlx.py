"""Adapters that MLX-LM really saves, with MLX's own answers, and small models that it can load."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from adapter_server.proof.miniature import Design, Miniature
from adapter_server.proof.shrinking import Bounds, shrink
from sweep.architectures import architectures, settings_of
from tests.support.parity import random_tokens
from tests.support.releases import RIGS
from tests.support.server import ROOT
from tests.support.vision import WITH_IMAGES

TOKENS = random_tokens("mlx", 24)
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
# MLX-LM's GELU is the exact one there, whatever the config says.
_TURNED = {"starcoder2": {"hidden_act": "gelu"}}
_TURNED["gemma4_text"] = {
    **{"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    **{"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2},
}
# MLX-LM's YaRN always truncates.
YARN = transformers.GptOssConfig().rope_parameters | {"truncate": True}
_TURNED["gpt_oss"] = {"rope_parameters": YARN}
_TURNED["gemma4"] = {"enable_moe_block": True, "top_k_experts": 2, **_EXPERTS}
# Published configs have these keys, which MLX-LM reads and Transformers does not write.
_PUBLISHED = {
    "apertus": {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    **{name: {"sliding_window_pattern": 2} for name in ("gemma3", "gemma3_text")},
    **{n: {"full_attention_interval": 2} for n in ("qwen3_5", "qwen3_5_moe", "qwen3_next")},
}


def job(model, folder, fine_tune_type="lora", *, iters=None, num_layers=-1, **parameters):
    """`parameters` go into `lora_parameters`. `ends` adds the embedding or head to all layers."""
    training = {"iters": iters, "learning_rate": 1e-3} if iters else {}
    return {
        **{"model": str(model), "folder": str(folder), "tokens": TOKENS, **training},
        **{"fine_tune_type": fine_tune_type, "num_layers": num_layers},
        "lora_parameters": {"rank": 4, "scale": 10.0, "dropout": 0.0} | parameters,
    }


def run_mlx(jobs):
    env = os.environ | {"PYTHONPATH": str(RIGS / "mlx"), "HF_HUB_OFFLINE": "1"}
    script = ROOT / "tests/support/mlx_training.py"
    subprocess.run([sys.executable, "-P", script, json.dumps(jobs)], env=env, check=True)


def mlx_logprobs(folder):
    """`[len(TOKENS), vocabulary]` under `base` and `adapted`."""
    return load_file(f"{folder}.safetensors")


def save_miniature(model_type, folder):
    dense = model_type.removesuffix("_moe")
    if dense in WITH_IMAGES:
        settings = WITH_IMAGES[dense]()[0].to_dict()
        if dense != model_type:
            settings["text_config"] |= _EXPERTS | {"shared_expert_intermediate_size": 64}
            for part in (settings, settings["text_config"], settings["vision_config"]):
                del part["model_type"]
        config = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
        model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        settings = config.to_dict() | {"architectures": [model_class.__name__]}
    else:
        model_class = getattr(transformers, name := architectures()[model_type])
        whole = settings_of(name, _TURNED.get(model_type, {}))
        settings, _ = shrink(whole, model_class.config_class, Bounds(512))
    miniature = Miniature(Design(model_class, settings, 512, torch.float32), folder)
    if model_type == "qwen3_5_moe":
        # Its published files hold all experts of a layer in one tensor.
        miniature.model.save_pretrained(folder, save_original_format=False)
    return str(folder)


def as_published(model, folder):
    """A copy of the model with the keys and layouts of published files, which MLX-LM expects."""
    folder.mkdir()
    for file in Path(model).iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file)
    loaded = transformers.AutoConfig.from_pretrained(model)
    config = loaded.to_dict() | json.loads(Path(model, "config.json").read_text())
    text = config.get("text_config", config)
    rope = text.get("rope_parameters") or {}
    rope = rope.get("full_attention", rope) if loaded.model_type == "olmo3" else rope
    text |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    text["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
    sizes = loaded.get_text_config()
    text["head_dim"] = text.get("head_dim") or sizes.hidden_size // sizes.num_attention_heads
    text.setdefault("num_experts", text.get("num_local_experts", 0))
    text["tie_word_embeddings"] = config.get("tie_word_embeddings", False)
    text |= _PUBLISHED.get(loaded.model_type, {})
    config["vocab_size"] = text["vocab_size"]
    (folder / "config.json").write_text(json.dumps(config))
    if loaded.model_type == "gpt_oss":
        tensors = load_file(file := folder / "model.safetensors")
        # MLX-LM takes these only in the direction of the quantised files.
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            tensors[f"{key}.weight"] = tensors.pop(key).mT.contiguous()
        file.unlink()
        save_file(tensors, file)
    return folder
