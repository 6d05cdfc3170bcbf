"""Runs the GPU's V2 model runner on a CPU, with Triton's interpreter.

A rig is a scratch copy of vLLM under `.rigs/`, put in front of the installed one. For 0.35 it
joins that release's Python files with the CPU binaries of the installed 0.32.
"""

import os
import shutil
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.server import ROOT

_RIGS = ROOT / ".rigs"
# Renamed with each change to how a rig is built, so that older ones are built again.
_COMPLETE = ".complete-2"
_PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def rig_environment(version):
    folders = [_built("packages", _install_packages), _built(version, _build_vllm)]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        "TRITON_INTERPRET": "1",
        "VLLM_USE_V2_MODEL_RUNNER": "1",
    }


def _built(name, build):
    folder = _RIGS / name
    if not (folder / _COMPLETE).exists():
        shutil.rmtree(folder, ignore_errors=True)
        build(folder)
        (folder / _COMPLETE).touch()
    return folder


def _install_packages(folder):
    pins = ROOT / "requirements" / "rigs.txt"
    install = ["install", "--no-deps", "--no-compile", "--target", folder, "--requirement", pins]
    subprocess.run([*_PIP, *install], check=True)


def _build_vllm(folder):
    installed, package = Path(find_spec("vllm").origin).parent, folder / "vllm"
    if folder.name == "0.32.0":
        shutil.copytree(installed, package)
    else:
        _unpack_python_files(folder)
        for binary in installed.glob("*.so"):
            shutil.copy(binary, package)
    with (package / "triton_utils" / "importing.py").open("a") as importing:
        importing.write("\nHAS_TRITON = True\n")
    # A GPU schedules the next step while one runs, which vLLM turns off on a CPU.
    platform = package / "platforms" / "cpu.py"
    turns_off = "scheduler_config.async_scheduling = False"
    platform.write_text(platform.read_text().replace(turns_off, "pass"))
    # The interpreter cannot run the kernel for `top_k` and `top_p`, so torch stands in for it.
    with (package / "v1" / "sample" / "ops" / "topk_topp_sampler.py").open("a") as sampler:
        sampler.write("\nHAS_TRITON = False\n")


def _unpack_python_files(folder):
    version = folder.name
    with TemporaryDirectory() as scratch:
        download = ["download", "--no-deps", "--dest", scratch, f"vllm=={version}"]
        subprocess.run([*_PIP, *download], check=True)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wanted = (".py", ".json", ".jinja", "METADATA")
            wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(wanted)])
    # vLLM picks its CPU platform by this suffix.
    metadata = folder / f"vllm-{version}.dist-info" / "METADATA"
    line = f"\nVersion: {version}"
    metadata.write_text(metadata.read_text().replace(line, f"{line}+cpu", 1))
