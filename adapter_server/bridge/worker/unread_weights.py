"""Has vLLM's model read the tensors of the base checkpoint, and notes those it passes over."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from vllm.model_executor.model_loader.utils import get_model_cls

from adapter_commons.errors import StartupError, quote
from adapter_server.bridge.contract import worker as patches
from adapter_server.bridge.messages import NAME_PREFIX_KEY
from adapter_server.bridge.plain_layers import PlainLayers, is_saved_by_bitsandbytes

_NAME, _BIAS = "name_in_checkpoint", "e_score_correction_bias"
# A call that returns one of these has only looked at a tensor's description.
_DESCRIPTIONS = (torch.Size, torch.dtype, torch.device, int)


@contextmanager
def noting_unread_weights(config: Any) -> Iterator[set[str]]:
    """Load the model within it. `config` is the `VllmConfig`."""
    watches: list[_Watch] = []
    unread: set[str] = set()
    prefix = config.additional_config.get(NAME_PREFIX_KEY, "")
    plain = _keep_plain_layers(config)

    def load_watched(load: Any, model: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
        # A draft model of the same class loads second.
        watches.append(watch := _Watch(set() if watches else unread))
        with watch:
            named = _renamed(model, _prefixed(prefix, watch.tagged(_unchanged(plain, weights))))
            loaded = load(model, named, *args, **kwargs)
            adopted = set(_adopt_routing_biases(model, watch.routing_biases))
        return loaded and loaded | adopted

    with patches.LOAD_WEIGHTS.during(get_model_cls(config.model_config), load_watched):
        yield unread


def _keep_plain_layers(config: Any) -> set[str]:
    """Returns the weights that a bitsandbytes checkpoint has left unquantised."""
    if not is_saved_by_bitsandbytes(config.model_config):
        return set()
    plain, scheme = (
        PlainLayers(config.model_config, config.load_config.download_dir),
        config.quant_config,
    )
    scheme.llm_int8_skip_modules = [*scheme.llm_int8_skip_modules, *plain.names]
    return plain.weights


def _unchanged(plain: set[str], weights: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for name, weight in weights:
        if name in plain and weight.dtype == torch.uint8:
            raise StartupError(
                f"vLLM has quantised {quote(name)}, which the model's files hold unquantised; "
                "serve the model's 16-bit weights"
            )
        yield name, weight


def _prefixed(prefix: str, weights: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for name, weight in weights:
        yield name if name.startswith((prefix, "lm_head.")) else prefix + name, weight


def _renamed(model: Any, weights: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Transformers now saves Gemma 3's vision tower without `vision_model` in its names."""
    if type(model).__name__ != "Gemma3ForConditionalGeneration":
        return weights
    tower = re.compile(r"vision_tower\.(?!vision_model\.)")
    return ((tower.sub("vision_tower.vision_model.", name), weight) for name, weight in weights)


def _adopt_routing_biases(model: Any, biases: dict[str, torch.Tensor]) -> Iterator[str]:
    """A layer of experts has a parameter for its router's bias, and its loader skips that."""
    for name, weight in model.named_parameters(remove_duplicate=False) if biases else ():
        if (key := name.replace(".routed_experts.", ".")) in biases:
            weight.data.copy_(biases[key])
            yield name


class _Watch(TorchFunctionMode):
    """Each model has its own loader, but none can use a tensor without a call to torch."""

    def __init__(self, unread: set[str]) -> None:
        super().__init__()
        self._unread = unread
        self.routing_biases: dict[str, torch.Tensor] = {}

    def tagged(self, weights: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        for name, tensor in weights:
            setattr(tensor, _NAME, name)
            self._unread.add(name)
            if name.endswith(f".experts.{_BIAS}"):
                self.routing_biases[name] = tensor
            yield name, tensor

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not isinstance(result, _DESCRIPTIONS) or func is torch.Tensor.item:
            self._unread -= {getattr(each, _NAME, "") for each in tree_leaves((args, kwargs))}
        return result
