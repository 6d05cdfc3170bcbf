"""Runs the command as in a client-only install: only what pyproject.toml brings can be imported."""

import sys
import tomllib
from importlib.metadata import packages_distributions, requires
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def installed_with(lines):
    found, waiting = {"adapter-server"}, list(lines)
    while waiting:
        wanted = Requirement(waiting.pop())
        name = canonicalize_name(wanted.name)
        if name not in found and (not wanted.marker or wanted.marker.evaluate({"extra": ""})):
            found.add(name)
            waiting += requires(name) or ()
    return found


def main():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    brought = installed_with(project["dependencies"])
    for module, owners in packages_distributions().items():
        if (
            brought.isdisjoint(map(canonicalize_name, owners))
            and module not in sys.stdlib_module_names
        ):
            sys.modules.setdefault(module, None)
    from adapter_server import Client, cli  # noqa: F401

    cli.main()


if __name__ == "__main__":
    main()
