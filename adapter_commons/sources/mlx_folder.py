"""Presents a LoRA or DoRA that MLX-LM saved as the readers of PEFT's folders take it.

MLX-LM adds `scale * x @ lora_a @ lora_b` to a layer's output, and does not divide by the rank.
The saved tensors say which layers were trained, so `num_layers` and `keys` are not read.
"""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import torch

from adapter_commons.errors import AdapterError, MisfitError, quote, quote_some
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.checkpoint import Checkpoint, LinearShape, bare
from adapter_commons.identity.peft_files import PeftFiles
from adapter_commons.sources.mlx_names import MODEL_TYPES, UNSURE_OF_TIE, transformers_name
from adapter_commons.sources.peft_folder import PeftFolder, read_tensors, validating
from adapter_commons.sources.peft_layout import CONFIG_FILE, MLX_WEIGHTS_FILE, is_mlx

_FUSE = "fuse it with `mlx_lm.fuse --dequantize` and serve the result as a base model"
_ONE_RUN = f"use the {CONFIG_FILE} and the {MLX_WEIGHTS_FILE} of one run of mlx_lm.lora"
_START, _EMBEDDING, _HEAD = "base_model.model.", "embed_tokens", "lm_head"
_EXPERTS = re.compile(r"(?P<layer>.+\.experts)\.(?P<name>gate_proj|up_proj|down_proj)")

# One module's `lora_a`, `lora_b` and, for DoRA, `m`.
_Saved = dict[str, torch.Tensor]


class _Parameters(pydantic.BaseModel, frozen=True):
    rank: Annotated[int, pydantic.Field(gt=0, lt=2**31)]
    scale: pydantic.FiniteFloat
    alpha: pydantic.FiniteFloat | None = None


class _Config(pydantic.BaseModel, frozen=True):
    """It holds all arguments of the run. Releases before 0.19 have the last two of these."""

    model: str | None = None
    fine_tune_type: Literal["lora", "dora", "full"] = "lora"
    lora_parameters: _Parameters | None
    lora_layers: int | None = None
    use_dora: bool | None = None

    @property
    def is_old(self) -> bool:
        return self.lora_layers is not None and "fine_tune_type" not in self.model_fields_set

    @property
    def is_dora(self) -> bool:
        return bool(self.use_dora) if self.is_old else self.fine_tune_type == "dora"


@dataclass(frozen=True)
class _Translated(PeftFolder):
    held: dict[str, torch.Tensor]

    def tensors(self) -> dict[str, torch.Tensor]:
        return dict(self.held)


def open_folder(path: Path, base: BaseModel, max_bytes: int) -> PeftFolder:
    """An adapter in PEFT's form, whether PEFT or MLX-LM saved it."""
    folder = PeftFolder.open(path, max_bytes)
    if not has_mlx_weights(path):
        if '"lora_parameters"' in folder.config_text and '"peft_type"' not in folder.config_text:
            raise AdapterError(
                f"its {CONFIG_FILE} is MLX-LM's, so its weights must be in {MLX_WEIGHTS_FILE}, "
                "with none of PEFT's beside them; wait for the run's first save, or copy a "
                "numbered checkpoint to that name"
            )
        return folder
    with validating(f"MLX-LM's {CONFIG_FILE}", _ONE_RUN):
        config = _Config.model_validate_json(folder.config_text)
    files = _translate(config, path / MLX_WEIGHTS_FILE, base, max_bytes)
    return _Translated(path, json.dumps(files.config), max_bytes, files.tensors)


def has_mlx_weights(folder: Path) -> bool:
    return is_mlx([file.name for file in folder.glob("adapter*") if file.is_file()])


def _translate(config: _Config, weights: Path, base: BaseModel, max_bytes: int) -> PeftFiles:
    if config.fine_tune_type == "full" or not (parameters := config.lora_parameters):
        raise AdapterError(
            f"MLX-LM trained whole layers (fine_tune_type: full), which is no adapter; {_FUSE}"
        )
    model_type = getattr(base.checkpoint.config, "model_type", base.model_type)
    if model_type not in MODEL_TYPES:
        raise AdapterError(
            f"MLX-LM saved it, and its layers for {quote(model_type)} are not known to equal those "
            f"of Transformers; {_FUSE}, or train it with PEFT"
        )
    rank, scale = parameters.rank, _scale(config, parameters)
    files = PeftFiles({"peft_type": "LORA", "task_type": "CAUSAL_LM", "use_dora": config.is_dora})
    files.config |= {"r": rank, "lora_alpha": scale * rank, "base_model_name_or_path": config.model}
    modules = _by_module(read_tensors(weights, max_bytes), is_dora=config.is_dora)
    try:
        _put_modules(modules, rank, scale, base.checkpoint, files)
    except MisfitError as error:
        mismatch = base.mismatch(config.model)
        raise MisfitError(f"{mismatch}: {error}" if mismatch else str(error)) from error
    return files


def _scale(config: _Config, parameters: _Parameters) -> float:
    """Early releases multiplied `scale` by `alpha / rank`. Later ones save `alpha` and ignore it.

    The key `use_dora` came shortly before that change, and nothing else dates a config.
    """
    alpha, rank, scale = parameters.alpha, parameters.rank, parameters.scale
    if not config.is_old or alpha in (None, rank):
        return scale
    assert alpha is not None
    if config.use_dora is None:
        return scale * alpha / rank
    raise AdapterError(
        "an MLX-LM before 0.19 saved it, and only some of those applied its alpha; remove alpha "
        f"from lora_parameters in {CONFIG_FILE}, and if the release was 0.14.1 or older, also set "
        f"scale to {scale * alpha / rank:g}"
    )


def _by_module(tensors: dict[str, torch.Tensor], *, is_dora: bool) -> dict[str, _Saved]:
    modules: dict[str, _Saved] = defaultdict(dict)
    if others := [key for key in tensors if not key.endswith((".lora_a", ".lora_b", ".m"))]:
        raise AdapterError(f"{quote_some(others)} are no part of a LoRA or DoRA of MLX-LM; {_FUSE}")
    for key, tensor in tensors.items():
        module, _, name = key.rpartition(".")
        modules[module][name] = tensor
    wanted = {"lora_a", "lora_b", "m"} if is_dora else {"lora_a", "lora_b"}
    for module, saved in modules.items():
        if saved.keys() != wanted:
            raise AdapterError(
                f"its config says {'DoRA' if is_dora else 'LoRA'}, but {quote(module)} has "
                f"{quote_some(saved)}; {_ONE_RUN}"
            )
    return modules


def _put_modules(
    modules: dict[str, _Saved], rank: int, scale: float, base: Checkpoint, into: PeftFiles
) -> None:
    layers = {bare(name): name for name in base.modules if not base.is_in_tower(name)}
    experts = {bare(name): name for name in base.experts}
    names = {transformers_name(module): module for module in modules}
    if len(names) < len(modules):
        raise AdapterError(f"it has two sets of factors for one layer; {_ONE_RUN}")
    for name, module in names.items():
        saved, match = modules[module], _EXPERTS.fullmatch(name)
        if match and (down := experts.get(f"{match['layer']}.down_proj")):
            target = f"{down.rpartition('.')[0]}.{match['name']}"
            _put(target, _of_experts(module, saved, rank, base.experts[down]), into)
        elif "embed" in name and name != _EMBEDDING:
            raise AdapterError(
                f"it adapts {quote(module)}, but of all embeddings only the tokens' takes a LoRA; "
                f"train it without that layer, or {_FUSE}"
            )
        elif name not in layers:
            raise MisfitError(
                f"the base model has no layer like MLX-LM's {quote(module)}; serve it on the model "
                "that it was trained for, or train it without that layer (lora_parameters.keys)"
            )
        else:
            _check_shapes(module, saved, rank, base.modules[layers[name]], name == _EMBEDDING)
            if name != _EMBEDDING:
                _put(layers[name], _of_linear(saved), into)
                continue
            # A model that MLX-LM ties has no head of its own to adapt.
            head = None if _HEAD in names else _tied_head(base)
            _put_embedding(layers[name], head, saved, scale, base, into)


def _put(module: str, tensors: dict[str, torch.Tensor], into: PeftFiles) -> None:
    into.config.setdefault("target_modules", []).append(module)
    into.tensors |= {f"{_START}{module}.{key}": each.contiguous() for key, each in tensors.items()}


def _of_linear(saved: _Saved) -> dict[str, torch.Tensor]:
    """lora_a: `[inputs, rank]`; lora_b: `[rank, outputs]`. DoRA's arithmetic is PEFT's."""
    factors = {"lora_A.weight": saved["lora_a"].T, "lora_B.weight": saved["lora_b"].T}
    return factors | ({"lora_magnitude_vector": saved["m"]} if "m" in saved else {})


def _of_experts(
    module: str, saved: _Saved, rank: int, down: LinearShape
) -> dict[str, torch.Tensor]:
    """lora_a: `[experts, rank, inputs]`; lora_b: `[experts, outputs, rank]`."""
    sizes = (down.inputs, down.outputs)
    inputs, outputs = sizes if module.endswith("down_proj") else reversed(sizes)
    a, b = saved["lora_a"], saved["lora_b"]
    # Older releases joined the first two dimensions.
    if a.shape == (down.experts * rank, inputs):
        a = a.view(down.experts, rank, inputs)
    if (a.shape, b.shape) != ((down.experts, rank, inputs), (down.experts, outputs, rank)):
        raise _misfit(module, rank)
    return {"lora_A.weight": a, "lora_B.weight": b}


def _put_embedding(
    module: str, head: str | None, saved: _Saved, scale: float, base: Checkpoint, into: PeftFiles
) -> None:
    """lora_a: `[tokens, rank]`; lora_b: `[rank, width]`. Unlike in PEFT, they reach a tied head."""
    a, b = saved["lora_a"], saved["lora_b"]
    if "m" in saved:
        # MLX-LM sets the length of each token's row, and PEFT that of each column.
        matrix = base.weight(module).addmm(a, b, alpha=scale)
        matrix *= (saved["m"] / matrix.norm(dim=1))[:, None]
        for end in filter(None, (module, head)):
            into.save_whole(end, {"weight": matrix})
        return
    _put(module, {"lora_embedding_A": a.T, "lora_embedding_B": b.T}, into)
    if head:
        _put(head, {"lora_A.weight": b, "lora_B.weight": a}, into)


def _tied_head(base: Checkpoint) -> str | None:
    if base.is_tied_by_config_only or (base.tied and base.config.model_type in UNSURE_OF_TIE):
        raise AdapterError(
            "it adapts the embedding, and its files do not say whether MLX-LM had tied this "
            f"model's head to that; train it without the embedding, or {_FUSE}"
        )
    return next(iter(base.tied), None)


def _check_shapes(
    module: str, saved: _Saved, rank: int, shape: LinearShape, is_embedding: bool
) -> None:
    wanted = {"lora_a": (shape.inputs, rank), "lora_b": (rank, shape.outputs)}
    lengths = (shape.inputs if is_embedding else shape.outputs,)
    if any(tensor.shape != wanted.get(name, lengths) for name, tensor in saved.items()):
        raise _misfit(module, rank)


def _misfit(module: str, rank: int) -> MisfitError:
    return MisfitError(
        f"its tensors for {quote(module)} do not fit the base model's layer at the rank {rank} of "
        f"its config; serve it on the model that it was trained for, and {_ONE_RUN}"
    )
