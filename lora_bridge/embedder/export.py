"""Turns a stored embedder back into the modules of sentence-transformers."""

import re
from collections.abc import Mapping

import torch

from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.encoding import NORMALIZE, Pooling
from adapter_commons.identity.peft_files import Module, PeftFiles
from lora_bridge.config import EMBEDDING_TASK
from lora_bridge.export import without_head


def export_embedder(
    pooling: Pooling, tensors: Mapping[str, torch.Tensor], into: PeftFiles, base: BaseModel
) -> None:
    without_head(into, base.checkpoint)
    _for_the_bare_model(into, base.checkpoint.bare_prefix)
    into.config["task_type"], width = EMBEDDING_TASK, base.embedding_width
    settings = {"pooling_mode": pooling.mode, "include_prompt": pooling.includes_prompt}
    into.modules.append(Module("Pooling", {"embedding_dimension": width, **settings}))
    for at, stage in enumerate(pooling.stages):
        if stage == NORMALIZE:
            into.modules.append(Module("Normalize", {}))
            continue
        own = {k.partition(".")[2]: t for k, t in tensors.items() if k.startswith(f"{at}.")}
        width, inputs = own["linear.weight"].shape
        config = {"in_features": inputs, "out_features": width, "bias": "linear.bias" in own}
        config["use_residual"] = stage.has_residual
        acting = {"activation_function": f"torch.nn.{stage.activation}"}
        into.modules.append(Module("Dense", config | acting, own))
    into.sentence_settings["similarity_fn_name"] = pooling.similarity
    if pooling.dimensions < width:
        into.sentence_settings["truncate_dim"] = pooling.dimensions


def _for_the_bare_model(files: PeftFiles, prefix: str) -> None:
    """Takes `prefix` off each module's name."""
    start = re.compile(rf"^(base_model\.(?:model\.)?){prefix}\.")
    files.tensors = {start.sub(r"\1", key): tensor for key, tensor in files.tensors.items()}
    lists = ("target_modules", "target_parameters", "feedforward_modules", "modules_to_save")
    for key in files.config.keys() & lists:
        files.config[key] = [name.removeprefix(f"{prefix}.") for name in files.config[key]]
    for key in files.config.keys() & ("rank_pattern", "alpha_pattern"):
        patterns = files.config[key].items()
        files.config[key] = {names.replace(rf"^{prefix}\.", "^"): n for names, n in patterns}
