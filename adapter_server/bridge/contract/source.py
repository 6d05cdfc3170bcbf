"""Reads a release of vLLM as text. That needs neither its dependencies nor a device."""

import ast
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path

_Function = ast.FunctionDef | ast.AsyncFunctionDef
# A definition, and the module that has it.
_Found = tuple[ast.AST, str]


class Source:
    def __init__(self, package: Path) -> None:
        """`package` is the folder named `vllm`."""
        self._package = package
        self._modules: dict[str, ast.Module | None] = {}

    def has(self, target: str) -> bool:
        """`target` is "module:name" or "module:Class.member"."""
        return self._find(target) is not None

    def parameters(self, target: str) -> list[str]:
        """Of a function, without `self`. Empty for anything else."""
        node, _ = self._find(target) or (None, "")
        if not isinstance(node, _Function):
            return []
        given = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]
        return [each.arg for each in given if each.arg not in ("self", "cls")]

    def _find(self, target: str) -> _Found | None:
        module, _, path = target.partition(":")
        name, _, member = path.partition(".")
        found = self._global(module, name)
        return self._member(*found, member) if found and member else found

    def _global(self, module: str, name: str) -> _Found | None:
        for node in _statements(self._parsed(module)):
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        return self._imported(module, node, alias.name)
                    if alias.name == "*" and (found := self._imported(module, node, name)):
                        return found
            elif _defines(node, name):
                return node, module
        submodule = self._parsed(f"{module}.{name}")
        return (submodule, f"{module}.{name}") if submodule else None

    def _imported(self, module: str, node: ast.ImportFrom, name: str) -> _Found | None:
        package = module if self._file(module).stem == "__init__" else module.rpartition(".")[0]
        origin = resolve_name("." * node.level + (node.module or ""), package)
        is_other = origin.startswith("vllm") and origin != module
        return self._global(origin, name) if is_other else (node, module)

    def _member(self, owner: ast.AST, module: str, name: str) -> _Found | None:
        """A method, a field, or an attribute that the class, its bases or a function assigns."""
        if not isinstance(owner, ast.ClassDef | _Function):
            return None
        # The last definition wins, as with overloads.
        for node in reversed(owner.body):
            if _defines(node, name):
                return node, module
        for inner in ast.walk(owner):
            is_named = isinstance(inner, ast.Attribute) and inner.attr == name
            if is_named and isinstance(getattr(inner, "ctx", None), ast.Store):
                return inner, module
        for base in getattr(owner, "bases", ()):
            parent = self._global(module, ast.unparse(base).partition("[")[0])
            if parent and parent[0] is not owner and (found := self._member(*parent, name)):
                return found
        return None

    def _file(self, module: str) -> Path:
        path = self._package.joinpath(*module.split(".")[1:])
        return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")

    def _parsed(self, module: str) -> ast.Module | None:
        if module not in self._modules:
            file = self._file(module)
            self._modules[module] = ast.parse(file.read_bytes()) if file.is_file() else None
        return self._modules[module]


def _statements(node: ast.AST | None) -> Iterator[ast.AST]:
    """Those that run as the module is imported."""
    for child in ast.iter_child_nodes(node) if node else ():
        is_block = isinstance(child, ast.If | ast.Try | ast.ExceptHandler)
        yield from _statements(child) if is_block else [child]


def _defines(node: ast.AST, name: str) -> bool:
    if isinstance(node, _Function | ast.ClassDef):
        return node.name == name
    targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
    return name in map(ast.unparse, targets)
