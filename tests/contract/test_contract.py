"""The bridge's declarations against vLLM's source, with no engine."""

import re
import shutil
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import vllm

from adapter_commons.errors import StartupError
from adapter_server.bridge import importing
from adapter_server.bridge.contract import cpu, frontend, scheduler, worker
from adapter_server.bridge.contract.check import NEWEST, OLDEST
from adapter_server.bridge.contract.terms import Patch
from adapter_server.http.routes import PATHS
from tests.contract.__main__ import routes_of, what_moved
from tests.support.releases import release
from tests.support.server import ROOT

INSTALLED = Path(find_spec("vllm").origin).parent
KNOWN = [f"0.{minor}.0" for minor in range(int(OLDEST[2:]), int(NEWEST[2:]) + 1)]
NEXT = f"0.{int(NEWEST[2:]) + 1}.0"


def test_the_installed_release():
    assert what_moved(INSTALLED, vllm.__version__) == []


@pytest.mark.slow
@pytest.mark.parametrize("version", KNOWN)
def test_each_known_release(version):
    assert what_moved(release(version) / "vllm", version) == []


@pytest.mark.slow
def test_each_listed_route_is_in_some_release_or_is_ours():
    found = set().union(*(routes_of(release(version) / "vllm") for version in KNOWN))
    files = [*ROOT.glob("adapter_server/http/*_routes.py"), *ROOT.glob("a*/*/frontend/http/*.py")]
    decorators = re.findall(r"@(?:\w+\.\w+|posted)\(.*", "".join(f.read_text() for f in files))
    ours = re.findall(r'"(/[^"]*|)"', "".join(decorators))
    found |= {prefix + path for path in ours for prefix in ("", "/v1", "/ui")}
    # FastAPI makes these, and the others are mounted.
    unnamed = {"/docs/oauth2-redirect", "/openapi.json", "/redoc"}
    assert PATHS - found == unnamed | {"/metrics", "/metrics/", "/static/{file}"}


@pytest.mark.slow
def test_a_newer_release_gets_a_warning_until_something_moves(tmp_path, capsys):
    package = shutil.copytree(release(KNOWN[-1]) / "vllm", tmp_path / "vllm")
    newer = SimpleNamespace(__version__=NEXT, __file__=package / "__init__.py")
    importing._check_release(newer)
    assert f"vLLM {NEXT} is newer" in capsys.readouterr().err

    def change(file, old, new):
        text = (package / file).read_text()
        (package / file).write_text(text.replace(old, new))

    change("v1/worker/gpu/model_runner.py", "def add_requests(self, ", "def add_requests(self, x, ")
    change("lora/model_manager.py", "def activate_adapter(", "def switch_on(")
    change("utils/system_utils.py", "def set_ulimit(", "def raise_limit(")
    change("entrypoints/anthropic/api_router.py", '"/v1/messages/count_tokens"', '"/v2/count"')
    signature, method, imported, route = what_moved(package, NEXT)
    assert "add_requests takes (x, scheduler_output), and no longer (scheduler_output)" in signature
    assert "LoRAModelManager.activate_adapter is gone. We patch it: Slot misses" in method
    assert imported == "vllm.utils.system_utils:set_ulimit is gone"
    assert "/v2/count is new" in route
    with pytest.raises(StartupError, match=r"is not supported, since 3 of .*add_requests"):
        importing._check_release(newer)


def test_a_patch_whose_target_is_missing_stops_the_start():
    with pytest.raises(StartupError, match=r"has no vllm\.lora\.model_manager:.*activate_adapter"):
        worker.ACTIVATE.set(SimpleNamespace(), None)


def test_each_declared_patch_is_applied():
    code = "".join(file.read_text() for file in (ROOT / "adapter_server/bridge").rglob("*.py"))
    declared = {**vars(cpu), **vars(frontend), **vars(scheduler), **vars(worker)}
    names = [name for name, term in declared.items() if isinstance(term, Patch)]
    assert names
    assert [name for name in names if f"patches.{name}" not in code] == []
