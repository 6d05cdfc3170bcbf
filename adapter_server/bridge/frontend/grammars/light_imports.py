"""Lets a sandbox import vLLM's code for grammars without the rest of vLLM, torch or Transformers.

Those would cost it many seconds and most of a gigabyte. The code that checks and compiles a grammar
only names them, in annotations and in functions that a trial never calls.
"""

import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_HEAVY = ("vllm", "torch", "transformers", "sentencepiece", "tiktoken")
_REAL = (
    "vllm.envs",
    "vllm.exceptions",
    "vllm.sampling_params",
    "vllm.utils.import_utils",
    "vllm.utils.mistral",
    "vllm.v1.structured_output.",
)


class _Anything(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _blank(name)


class _Blank(metaclass=_Anything):
    """It can be called, subclassed and named in an annotation, and does nothing."""

    __slots__ = ()

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(_Blank, name)


def _blank(name: str) -> type:
    # msgspec takes no base class that has an `__init__`, or a metaclass of its own.
    return (
        type(name, (), {"__slots__": ()}) if name.endswith("Mixin") else type(name, (_Blank,), {})
    )


class _BlankModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _blank(name))


class _Finder(MetaPathFinder, Loader):
    def __init__(self, packages: Path) -> None:
        self._packages = packages

    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in _HEAVY:
            return None
        if name.startswith(_REAL):
            return PathFinder.find_spec(name, path)
        spec = ModuleSpec(name, self)
        spec.submodule_search_locations = [str(self._packages.joinpath(*name.split(".")))]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _BlankModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install() -> None:
    """Nothing undoes this, so only a sandbox may call it."""
    package = find_spec("vllm")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("vLLM is not installed")
    # xgrammar's bindings would build an extension for any torch that they find.
    sys.modules["torch"] = None  # type: ignore[assignment]
    __import__("tvm_ffi")
    del sys.modules["torch"]
    sys.meta_path.insert(0, _Finder(Path(package.origin).parents[1]))
