"""Finds the first layer in which the engine and Transformers part ways.

The two name and fuse their modules differently. So a module of Transformers counts as matched if
any module of the engine's layer of that number gave nearly the same rows.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

# By the module's name, and a number for each tensor that it returned.
Outputs = dict[str, torch.Tensor]
_LAYER = re.compile(r"(.*?\.(\d+))(\.\w+)?(\.[\w.]+)?#\d+")
_FLOAT32_LIMIT = 1e-4
_ROUNDING_FACTOR = 4


@contextmanager
def recording(model: torch.nn.Module) -> Iterator[Outputs]:
    """The rows that each module returns first, in the order in which the modules finish."""
    outputs: Outputs = {}

    def keep(name: str, _: Any, __: Any, result: Any) -> None:
        found = result if isinstance(result, tuple) else (result,)
        rows = [each.float() for each in found if _has_rows(each)]
        # vLLM's layers return a branch and the residual, which the next norm adds up.
        if len(rows) == 2 and rows[0].shape == rows[1].shape:
            rows.append(rows[0] + rows[1])
        for number, each in enumerate(rows):
            outputs.setdefault(f"{name}#{number}", each.flatten(0, -2).cpu().clone())

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        yield outputs


def _has_rows(value: Any) -> bool:
    return torch.is_tensor(value) and value.ndim > 1 and value.is_floating_point()


def first_difference(
    served: Mapping[str, torch.Tensor], exact: Outputs, rounded: Outputs | None
) -> str | None:
    """Names the layer as Transformers does. `rounded` is its own run in 16 bits."""
    layers = [match for match in map(_LAYER.fullmatch, exact) if match and match[0].endswith("#0")]
    theirs = [match for match in map(_LAYER.fullmatch, served) if match]

    def differs(match: re.Match[str]) -> bool:
        rows, limit = exact[match[0]], _FLOAT32_LIMIT
        if rounded and match[0] in rounded:
            limit = max(limit, _ROUNDING_FACTOR * _distance(rounded[match[0]], rows))
        candidates = (served[m[0]] for m in theirs if m[2] == match[2])
        return all(not _distance(each, rows) <= limit for each in candidates)

    for layer in (match for match in layers if not match[3] and differs(match)):
        parts = (m for m in layers if m[1] == layer[1] and m[3] and not m[4])
        # A part that the engine has fused with others cannot be told apart.
        named = (part for part in parts if any(m[3] == part[3] for m in theirs))
        part = next((part[3] for part in named if differs(part)), "")
        return (layer[1] + part).removeprefix("base_model.model.")
    return None


def _distance(found: torch.Tensor, rows: torch.Tensor) -> float:
    """The median relative error of the later half of the rows, which lie beyond any window."""
    if found.shape[1] != rows.shape[1]:
        return torch.inf
    # The engine's first step may have taken only the beginning of the prompt.
    rows = rows[: len(found)]
    errors = (found[: len(rows)] - rows).norm(dim=1) / rows.norm(dim=1).clamp(min=1e-12)
    return float(errors[len(rows) // 2 :].median())
