"""What `make setup` and the Dockerfile would install on a GPU."""

import os
import re
import shutil
import subprocess

import pytest

from adapter_server.bridge.contract.check import NEWEST
from adapter_server.bridge.importing import set_environment
from tests.support.dependencies import declared
from tests.support.server import ROOT


def test_both_install_the_newest_release():
    assert f"\nvllm=={NEWEST}.0\n" in (ROOT / "requirements/gpu.txt").read_text()
    assert f"VLLM_VERSION={NEWEST}.0\n" in (ROOT / "Dockerfile").read_text()


def test_an_old_driver_is_named_before_anything_is_installed(tmp_path):
    for folder in ("scripts", "requirements"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    banner = "| NVIDIA-SMI 550.54.15   Driver Version: 550.54.15   CUDA Version: 12.4   |"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{banner}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {**os.environ, "DEVICE": "gpu", "PATH": f"{tmp_path}:{os.environ['PATH']}"}

    result = subprocess.run(tmp_path / "scripts/setup.sh", env=env, capture_output=True, text=True)

    assert "needs CUDA 13, but the NVIDIA driver supports only CUDA 12" in result.stderr
    assert (result.returncode, (tmp_path / ".venv").exists()) == (2, False)


@pytest.mark.parametrize("status", [0, 1])
def test_a_gpus_kernels_are_downloaded_with_the_environments_programs_on_the_path(tmp_path, status):
    for folder in ("scripts", "requirements"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    programs = tmp_path / ".venv/bin"
    programs.mkdir(parents=True)
    scripts = {"python": "", "ninja": "", "vllm": f'echo "$1" "$(command -v ninja)"; exit {status}'}
    for name, script in scripts.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    env = {**os.environ, "DEVICE": "gpu", "PYTHON": str(programs / "python")}

    result = subprocess.run(tmp_path / "scripts/setup.sh", env=env, capture_output=True, text=True)

    assert (result.returncode, "To try again" in result.stderr) == (0, bool(status))
    assert f"download-kernels {programs / 'ninja'}\n" in result.stdout


def test_the_engine_finds_ninja_although_the_environment_is_not_activated(monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": "/nowhere"})
    set_environment()
    assert shutil.which("ninja", path=os.environ["PATH"])


def test_what_we_declare_admits_the_versions_of_the_docker_image():
    lists = ((ROOT / f"requirements/{name}.txt").read_text() for name in ("image", "docker"))
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", "\n".join(lists), re.MULTILINE))
    wanted = declared("shared")
    assert len(wanted) > 10
    assert [each for each in wanted if pins[each.name] not in each.specifier] == []


def test_an_idle_connection_outlasts_a_load_balancers_ten_minutes(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    set_environment()
    assert int(os.environ["VLLM_HTTP_TIMEOUT_KEEP_ALIVE"]) > 600
