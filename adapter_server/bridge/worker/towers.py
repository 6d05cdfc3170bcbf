"""Encodes each adapter's images with what it has trained of the vision tower and its connector.

A tower runs eagerly, before the language model, so it can simply run once for each such adapter in
the step. vLLM's own LoRA for towers would need every layer's rows counted in advance, and takes
neither scales nor whole weights.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.functional import linear
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear

from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.checkpoint import LinearShape
from adapter_commons.worker.holder import Tensors
from adapter_server.bridge.messages import stamps_in
from lora_bridge.factors import USUAL_PARTS, canonical_factors, is_vision, plain_name
from lora_bridge.lora.towers import as_matrix, whole_in
from lora_bridge.lora.vectors import Role, vectors_in

# By request, which of its images a step encodes.
Images = dict[str, list[int]]


@dataclass(frozen=True, eq=False)
class _Place:
    """Where this rank computes one of Transformers' linear layers."""

    layer: Any
    shape: LinearShape
    # The rank's outputs and inputs of that layer, and where the former lie among `layer`'s.
    outputs: list[slice]
    inputs: slice
    columns: slice

    def own(self, role: str, values: torch.Tensor) -> torch.Tensor:
        if role not in ("a", Role.INPUT_SCALE):
            values = torch.cat([values[rows] for rows in self.outputs])
        return values[..., self.inputs] if role in ("a", "weight", Role.INPUT_SCALE) else values


@dataclass(frozen=True)
class _Trained:
    # By role: the factors "a" and "b", a whole "weight" or "bias", and the vectors.
    layers: dict[_Place, dict[str, torch.Tensor]]
    # The parameters of all other layers, each with what takes its place.
    parameters: list[tuple[torch.nn.Parameter, torch.Tensor]]


class Towers:
    def __init__(self, model: torch.nn.Module, dtype: torch.dtype) -> None:
        """`dtype` is the one that an adapter's own products run in."""
        self._dtype = dtype
        self._places: dict[str, _Place] = {}
        self._parameters: dict[str, torch.nn.Parameter] = {}
        for name, module in model.named_modules():
            if is_vision(name) and isinstance(module, LinearBase | torch.nn.Linear):
                self._places |= _places(plain_name(name), module)
            elif is_vision(name):
                own = module.named_parameters(prefix=name, recurse=False)
                self._parameters |= {plain_name(key): parameter for key, parameter in own}
        # These stay in host memory, and each layer's go to the device as it runs.
        self._trained: dict[str, _Trained] = {}
        self._requests: dict[str, str] = {}

    def adaptable(self, names: Iterable[str]) -> dict[str, LinearShape]:
        """Those of the linear layers and parameters, named as in PEFT, that the tower has."""
        shapes = {name: as_matrix(tuple(each.shape)) for name, each in self._parameters.items()}
        for name, place in self._places.items():
            shapes[name] = shapes[f"{name}.weight"] = place.shape
            shapes[f"{name}.bias"] = LinearShape(place.shape.outputs, 1)
        return {name: shapes[plain_name(name)] for name in names if plain_name(name) in shapes}

    def load(self, digest: str, tensors: Tensors) -> None:
        """`tensors` are the tower's part of a stored LoRA."""
        trained = _Trained(defaultdict(dict), [])
        found = {(module, str(role)): each for (module, role), each in vectors_in(tensors).items()}
        for module, factors in canonical_factors(tensors).items():
            found |= {(module, "a"): factors.a, (module, "b"): factors.b}
        for name, values in whole_in(tensors).items():
            if (parameter := self._parameters.get(plain_name(name))) is not None:
                trained.parameters.append((parameter, values.to(parameter.dtype)))
            else:
                module, _, role = name.rpartition(".")
                found[module, role] = values
        for (module, role), values in found.items():
            place = self._places[plain_name(module)]
            trained.layers[place][role] = place.own(role, values).to(self._dtype).contiguous()
        self._trained[digest] = trained

    def drop(self, digest: str) -> None:
        self._trained.pop(digest, None)

    def track(self, output: Any) -> None:
        """As `StepReader.track`."""
        for request_id in output.finished_req_ids:
            self._requests.pop(request_id, None)
        for request in (each for each in output.scheduled_new_reqs if each.mm_features):
            stamp = stamps_in(request.sampling_params).get(Kind.LORA)
            if stamp and stamp.digest in self._trained:
                self._requests[request.req_id] = stamp.digest

    def in_turn(self, images: Images) -> Iterator[Images]:
        """Each adapter's share of `images`, while the tower is that adapter's."""
        shares: dict[str, Images] = defaultdict(dict)
        for request_id, own in images.items():
            shares[self._requests.get(request_id, "")][request_id] = own
        for digest, share in shares.items():
            with _lending(self._trained.get(digest) or _Trained({}, [])):
                yield share


def _places(name: str, layer: Any) -> dict[str, _Place]:
    """vLLM may fuse several of Transformers' layers, and give each rank a share of each."""
    if isinstance(layer, torch.nn.Linear):
        widths, inputs = [layer.out_features], layer.in_features
    else:
        widths, inputs = getattr(layer, "output_sizes", [layer.output_size]), layer.input_size
    is_split = isinstance(layer, ColumnParallelLinear) and not layer.gather_output
    ranks, rank = (layer.tp_size, layer.tp_rank) if is_split else (1, 0)
    own = _share(0, inputs, layer.tp_size, layer.tp_rank) if _is_summed(layer) else slice(None)
    owner, _, leaf = name.rpartition(".")
    parts = {name: widths}
    if leaf in USUAL_PARTS:
        parts = {f"{owner}.{p}": [w] for p, w in zip(USUAL_PARTS[leaf], widths, strict=True)}
    places, column = {}, 0
    for part, pieces in parts.items():
        starts = accumulate([0, *pieces[:-1]])
        outputs = [_share(at, size, ranks, rank) for at, size in zip(starts, pieces, strict=True)]
        columns = slice(column, column := column + sum(pieces) // ranks)
        places[part] = _Place(layer, LinearShape(sum(pieces), inputs), outputs, own, columns)
    return places


def _share(start: int, size: int, ranks: int, rank: int) -> slice:
    return slice(start + size // ranks * rank, start + size // ranks * (rank + 1))


def _is_summed(layer: Any) -> bool:
    """Whether each rank has some of its inputs, and the ranks' outputs are added up."""
    return isinstance(layer, RowParallelLinear) and layer.tp_size > 1


@contextmanager
def _lending(trained: _Trained) -> Iterator[None]:
    with ExitStack() as stack:
        for parameter, values in trained.parameters:
            stack.callback(setattr, parameter, "data", parameter.data)
            parameter.data = values.to(parameter.device)
        for place, own in trained.layers.items():
            run = partial(_adapted, place.layer.forward, place, own)
            stack.enter_context(patch.object(place.layer, "forward", run))
        yield


def _adapted(forward: Any, place: _Place, held: Mapping[str, torch.Tensor], x: torch.Tensor) -> Any:
    """The layer's own output, with this part's columns as `Role` describes them."""
    layer, own = place.layer, {role: values.to(x.device) for role, values in held.items()}
    dtype = next(iter(own.values())).dtype
    # Only a layer of one part has its input scaled.
    output = forward(x := (x * own[Role.INPUT_SCALE]).to(x.dtype) if Role.INPUT_SCALE in own else x)

    def product(weight: torch.Tensor) -> Any:
        y = linear(x.to(dtype), weight)
        return tensor_model_parallel_all_reduce(y) if _is_summed(layer) else y

    columns = (output[0] if isinstance(output, tuple) else output)[..., place.columns]
    bias = 0 if layer.bias is None else layer.bias[place.columns].float()
    y = product(own["weight"]).float() if "weight" in own else columns.float() - bias
    if "a" in own:
        y += linear(product(own["a"]), own["b"])
    columns.copy_(y * own.get(Role.SCALE, 1) + own.get("bias", bias) + own.get(Role.SHIFT, 0))
    return output
