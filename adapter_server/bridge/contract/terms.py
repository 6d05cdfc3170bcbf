"""The two ways in which we depend on vLLM's insides: we use some, and we patch some."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from packaging.version import Version

from adapter_commons.errors import StartupError
from adapter_server.bridge.contract.source import Source

Wrapper = Callable[..., Any]


class Use:
    def __init__(self, owner: str, members: str, since: str = "0", until: str = "99") -> None:
        """`owner` is "module" or "module:Class", below `vllm`. `until` is the last release.

        A function among `members` may list its parameters, as in "f(a, b) g(a, ..., c)". There
        `g` must start with `a`, and must have `c` anywhere.
        """
        self._prefix = f"vllm.{owner}{'.' if ':' in owner else ':'}"
        self._members: list[tuple[str, str]] = re.findall(r"(\w+)(\(.*?\))?", members)
        self._since, self._until = Version(since).release, Version(until).release

    def covers(self, version: str) -> bool:
        return self._since <= Version(version).release[:2] <= self._until

    @property
    def applies(self) -> bool:
        """Whether the term covers the vLLM that this process has imported."""
        return self.covers(sys.modules["vllm"].__version__)

    def changes(self, source: Source) -> Iterator[str]:
        for name, expected in self._members:
            target = self._prefix + name
            if not source.has(target):
                yield f"{target} is gone"
            elif expected and not _fits(found := source.parameters(target), expected):
                yield f"{target} takes ({', '.join(found)}), and no longer {expected}"


class Patch(Use):
    def __init__(self, target: str, reason: str, since: str = "0", until: str = "99") -> None:
        """`target` is "module:function(a, b)" or "module:Class.member(a, b)"."""
        path, bracket, parameters = target.partition("(")
        owner, self._name = re.split(r"[:.](?=\w+$)", path)
        super().__init__(owner, self._name + bracket + parameters, since, until)
        self.target, self.reason = f"vllm.{path}", reason

    def changes(self, source: Source) -> Iterator[str]:
        return (f"{change}. We patch it: {self.reason}" for change in super().changes(source))

    def set(self, owner: object, value: object) -> Any:
        """`owner` is the module, the class or an instance. Returns what was there."""
        original = self._original(owner)
        setattr(owner, self._name, value)
        return original

    def around(self, owner: object) -> Callable[[Wrapper], None]:
        """A decorator. Its function takes each call, with the original as its first argument."""

        def install(wrapper: Wrapper) -> None:
            original = self._original(owner)
            patched = wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
            setattr(owner, self._name, patched)

        return install

    def vary(self, owner: object, choose: Callable[[Any], Any]) -> None:
        """Each read of an instance's attribute gives what `choose` makes of the original.

        A copy of the instance varies too, until that attribute is assigned there.
        """
        original = self._original(owner)
        del vars(owner)[self._name]
        varying = type("Varying", (), {"__get__": lambda *_: choose(original)})()
        owner.__class__ = type(type(owner).__name__, (type(owner),), {self._name: varying})

    def is_on(self, owner: object) -> bool:
        return self._name in getattr(owner, "__dict__", ())

    @contextmanager
    def during(self, owner: object, wrapper: Wrapper) -> Iterator[None]:
        """As `around`, until the block is left."""
        own = vars(owner).get(self._name)
        self.around(owner)(wrapper)
        try:
            yield
        finally:
            delattr(owner, self._name) if own is None else setattr(owner, self._name, own)

    def _original(self, owner: object) -> Any:
        if not (hasattr(owner, self._name) or self._name in getattr(owner, "__annotations__", ())):
            raise StartupError(
                f"{type(owner).__name__} has no {self.target}, which this server must patch; use "
                "a vLLM that docs/install.md lists"
            )
        return getattr(owner, self._name, None)


def _fits(found: list[str], expected: str) -> bool:
    leading, more, anywhere = expected.partition("...")
    first, rest = re.findall(r"\w+", leading), re.findall(r"\w+", anywhere)
    return (found[: len(first)] if more else found) == first and {*rest} <= {*found}
