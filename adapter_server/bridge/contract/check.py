"""Holds a release of vLLM against what the bridge declares and imports."""

import ast
from collections.abc import Iterator
from pathlib import Path

from adapter_server.bridge.contract import cpu, frontend, scheduler, text, worker
from adapter_server.bridge.contract.source import Source
from adapter_server.bridge.contract.terms import Use

OLDEST, NEWEST = "0.32", "0.36"
TERMS = [
    term
    for module in (cpu, frontend, scheduler, text, worker)
    for term in (*vars(module).values(), *module.USES)
    if isinstance(term, Use)
]


def changed_terms(source: Source, version: str) -> list[str]:
    return [change for term in TERMS if term.covers(version) for change in term.changes(source)]


def missing_imports(source: Source) -> list[str]:
    return [f"{name} is gone" for name in sorted({*_imports()}) if not source.has(name)]


def _imports() -> Iterator[str]:
    """An import inside a function is for some releases only, and has a term of its own."""
    for file in Path(__file__).parents[1].rglob("*.py"):
        for node in ast.parse(file.read_bytes()).body:
            for each in () if isinstance(node, ast.FunctionDef) else ast.walk(node):
                if isinstance(each, ast.ImportFrom) and f"{each.module}.".startswith("vllm."):
                    yield from (f"{each.module}:{alias.name}" for alias in each.names)
