"""Finds out what vLLM wants to know about a chat template. Only a sandbox may call this.

vLLM searches a template's syntax tree to choose the form of a message's content. Its releases
search differently, so we run the installed one's own functions. We take them from their file,
because importing vLLM would cost each sandbox process many seconds and most of a gigabyte.
"""

import __future__

import ast
from collections import deque
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2

from adapter_commons.templates.template_jobs import parse, variables


class _EachOnce(deque[str]):
    """vLLM 0.32 searches forever if a template assigns two names for the messages to each other."""

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__(names)
        self._seen = set(self)

    def append(self, name: str) -> None:
        if name not in self._seen:
            self._seen.add(name)
            super().append(name)


def _vllm_functions() -> dict[str, Any]:
    """The plain functions of `vllm.renderers.hf`, with the two imports that the search needs."""
    package = find_spec("vllm")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("vLLM is not installed")
    file = Path(package.origin).parent / "renderers" / "hf.py"
    module = ast.parse(file.read_bytes())
    module.body = [
        node
        for node in module.body
        if isinstance(node, ast.FunctionDef) and not node.decorator_list
    ]
    names: dict[str, Any] = {"jinja2": jinja2, "deque": _EachOnce}
    exec(compile(module, file, "exec", __future__.annotations.compiler_flag), names)
    return names


_loops_over_content = _vllm_functions()["_iter_nodes_assign_content_item"]


def study(template: str) -> tuple[bool, list[str]]:
    """Whether it takes a message's content as a list of parts, and the variables that it reads."""
    tree = parse(template)
    try:
        takes_parts = any(_loops_over_content(tree))
    except (AssertionError, RecursionError):  # vLLM falls back on strings too.
        takes_parts = False
    return takes_parts, variables(template)
