"""What `make setup` and the Dockerfile would install on a GPU."""

import os
import shutil
import subprocess

from adapter_server.bridge.contract.check import NEWEST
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
