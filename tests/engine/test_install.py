"""The package as users install it, outside the checkout, and the shipped examples."""

import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from vllm.platforms import current_platform

from tests.support.dependencies import minimums
from tests.support.server import ROOT, Server

pytestmark = pytest.mark.slow
_PACKAGES = ("adapter_server", "adapter_commons", "adapter_cpu", "prompt_adapter", "lora_bridge")
# Ray is tested at its minimum apart, and Alembic alone can run its scripts.
_IMPORT_ALL = """
import importlib, pathlib, sys, sysconfig
from adapter_server.bridge.importing import import_vllm

import_vllm()
root = pathlib.Path(sysconfig.get_path("purelib"))
files = [file for package in sys.argv[1:] for file in (root / package).rglob("[!_]*.py")]
# The sandbox's module for grammars puts a stand-in in torch's place, so it comes last.
for file in sorted(files, key=lambda file: file.match("grammars/jobs.py")):
    parts = file.relative_to(root).with_suffix("").parts
    if not {"ray_serve", "migrations"} & set(parts):
        importlib.import_module(".".join(parts))
"""


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture
def repository(tmp_path):
    """A git repository with the working tree's files."""
    folder = tmp_path / "repository"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All", cwd=folder)
    return folder


def install(source, folder):
    """Into a new environment that sees this one's vLLM, but not the checkout."""
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder.parent)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (packages / "engine.pth").write_text(sysconfig.get_path("purelib"))
    run(
        folder / "bin/python",
        "-m",
        "pip",
        "install",
        "--force-reinstall",
        "--no-deps",
        source,
        cwd=folder,
    )
    # With dependencies, pip finds nothing to add to the engine's packages or to replace in them.
    assert "Would install" not in run(
        folder / "bin/python",
        "-m",
        "pip",
        "install",
        "--dry-run",
        "adapter-server",
        "--no-index",
        cwd=folder,
    )
    return packages


def downgrade_to_the_minimums(folder):
    """None of them may be one that vLLM's packages forbid."""
    pins = minimums("shared", "verify")
    said = run(folder / "bin/python", "-m", "pip", "install", "--no-compile", *pins, cwd=folder)
    conflicts = re.findall(r"^\S+ \S+ requires .*, but you have .*", said, re.MULTILINE)
    assert [line for line in conflicts if not line.startswith("import-linter ")] == []


def install_a_wheel(repository, folder):
    built = run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=repository)
    assert "WARNING" not in built
    return install(next(repository.glob("dist/*.whl")), folder)


def test_a_wheel_and_a_git_url_install_the_same_files_and_run_on_the_minimums(repository, tmp_path):
    folder = tmp_path / "git"
    with ThreadPoolExecutor() as pool:
        from_wheel = pool.submit(install_a_wheel, repository, tmp_path / "wheel")
        from_git = install(f"git+file://{repository}", folder)
        downgrade_to_the_minimums(folder)
        for package in _PACKAGES:
            both = (from_wheel.result() / package, from_git / package)
            run("diff", "-r", "-x", "__pycache__", *both, cwd=tmp_path)
        shutil.rmtree(repository)

        imports = pool.submit(run, folder / "bin/python", "-c", _IMPORT_ALL, *_PACKAGES, cwd=folder)
        shown = run(folder / "bin/adapter-server", "demo", "--once", "--port", 0, cwd=tmp_path)
    imports.result()
    answers = shown.partition("Our flight was a disaster.\n")[2].splitlines()[1:4]
    assert [answer[23:] for answer in answers] == [
        "negative",
        '{"topic": "travel"}',
        '{"topic": "travel", "mood": "negative"}',
    ]
    assert "curl http://127.0.0.1:" in shown


def test_the_example_config_for_this_machine_serves():
    file = "configs/cpu.yaml" if current_platform.is_cpu() else "configs/gpu.yaml"
    with Server(["--config", file]) as server:
        review = [{"role": "user", "content": "What a lovely cake!"}]
        reply = server.post("/v1/chat/completions", model="mood", messages=review, temperature=0)
    assert reply["choices"][0]["message"]["content"] == "positive"


@pytest.mark.wide
def test_the_python_example_of_the_readme():
    code = (ROOT / "README.md").read_text().partition("```python\n")[2].partition("```")[0]
    assert "negative" in run(sys.executable, "-c", code, cwd=ROOT).splitlines()
