"""Says what has moved in a release of vLLM that the bridge relies on. If any has, it fails."""

import argparse
import re
import sys

from adapter_server.bridge.contract.check import changed_terms, missing_imports
from adapter_server.bridge.contract.source import Source
from adapter_server.http.routes import PATHS
from tests.support.releases import release

_ROUTE = re.compile(
    r'\.(?:get|post|put|patch|delete|head|websocket|api_route|add_api_route)\(\s*"(/[^"]*)"'
)


def routes_of(package):
    """Without those of pooling and speech models, which the server never mounts."""
    found = package.glob("entrypoints/**/*.py")
    files = (file for file in found if not {"pooling", "speech_to_text"} & {*file.parts})
    return {path for file in files for path in _ROUTE.findall(file.read_text("utf-8"))}


def what_moved(package, version):
    source = Source(package)
    routes = [f"the route {path} is new, and stays closed" for path in routes_of(package) - PATHS]
    return [*changed_terms(source, version), *missing_imports(source), *sorted(routes)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.contract", description=__doc__)
    parser.add_argument("version", help="as pip names it, such as 0.36.0")
    version = parser.parse_args().version
    moved = what_moved(release(version) / "vllm", version)
    print("\n".join(moved) or f"Nothing that the bridge relies on has moved in vLLM {version}.")
    sys.exit(bool(moved))
