"""The steps between a pooled hidden state and the finished vector."""

from collections.abc import Mapping

import torch
from pydantic import BaseModel, Field
from torch.nn.functional import linear, normalize

from adapter_commons.errors import AdapterError, MisfitError, quote
from adapter_commons.identity.encoding import NORMALIZE, Pooling, Stage
from adapter_commons.sources.peft_folder import read_tensors
from adapter_commons.sources.sentence_folder import ELSEWHERE, SentenceFolder

ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_VECTOR, _MAX_DIMENSIONS = "sentence_embedding", 2**15


class _Wiring(BaseModel):
    module_input_name: str = _VECTOR
    module_output_name: str | None = None


class _Dense(_Wiring):
    in_features: int
    out_features: int = Field(gt=0, le=_MAX_DIMENSIONS)
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {
            "linear.weight": (self.out_features, self.in_features)
        }
        if self.bias:
            shapes["linear.bias"] = (self.out_features,)
        if self.use_residual and self.in_features != self.out_features:
            shapes["residual.weight"] = shapes["linear.weight"]
        return shapes


def read_stages(
    saved: SentenceFolder, width: int, max_bytes: int
) -> tuple[tuple[Stage, ...], dict[str, torch.Tensor], int]:
    """The modules behind the pooling, their tensors, and the width that they end with."""
    stages: list[Stage] = []
    tensors: dict[str, torch.Tensor] = {}
    for kind, subfolder in saved.modules[1:]:
        if kind not in ("Dense", "Normalize"):
            raise AdapterError(
                f"its module {quote(kind)} is not served, but only Dense and Normalize; {ELSEWHERE}"
            )
        if kind == "Normalize":
            # Older releases save no file for it.
            if saved.has(f"{subfolder}/config.json"):
                _check_wiring(saved.config(subfolder, _Wiring))
            stages.append(NORMALIZE)
            continue
        _check_wiring(dense := saved.config(subfolder, _Dense))
        own = read_tensors(saved.file(f"{subfolder}/model.safetensors"), max_bytes)
        if dense.in_features != width or {k: t.shape for k, t in own.items()} != dense.shapes:
            raise MisfitError(
                f"{subfolder} does not fit its weights, or the {width} values that it is given; "
                "use the files of one save"
            )
        tensors |= {f"{len(stages)}.{name}": tensor for name, tensor in own.items()}
        activation = activation_name(dense.activation_function, ACTIVATIONS)
        stages.append(Stage("Dense", activation, dense.use_residual))
        width = dense.out_features
    return tuple(stages), tensors, width


def activation_name(path: str, served: tuple[str, ...]) -> str:
    if not path.startswith("torch.") or (name := path.rpartition(".")[2]) not in served:
        raise AdapterError(
            f"its activation {quote(path)} is not served; use one of {', '.join(served)}"
        )
    return name


def _check_wiring(module: _Wiring) -> None:
    if module.module_input_name != _VECTOR or module.module_output_name not in (None, _VECTOR):
        raise AdapterError(f"one of its modules acts on more than the {_VECTOR}; {ELSEWHERE}")


def finished(
    pooled: torch.Tensor,
    pooling: Pooling,
    tensors: Mapping[str, torch.Tensor],
    dimensions: int | None = None,
) -> torch.Tensor:
    """`pooled` is `[texts, width]`. Cut to `dimensions`, a normalised vector is so again."""
    x = pooled
    for at, stage in enumerate(pooling.stages):
        if stage == NORMALIZE:
            # The squares of float32 values may overflow, and would give zeros.
            x = normalize(x.double(), dim=-1).float()
            continue
        y = linear(x, tensors[f"{at}.linear.weight"], tensors.get(f"{at}.linear.bias"))
        y = getattr(torch.nn, stage.activation)()(y)
        if stage.has_residual:
            skip = tensors.get(f"{at}.residual.weight")
            y = y + (x if skip is None else linear(x, skip))
        x = y
    x = x[:, : dimensions or pooling.dimensions]
    return normalize(x, dim=-1) if dimensions and pooling.normalizes else x
