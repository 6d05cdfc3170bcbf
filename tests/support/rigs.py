"""Runs the lines that GPU users run on a CPU, with Triton's interpreter.

A rig is a scratch copy of vLLM under `.rigs/`, put in front of the installed one. It joins a
release's Python files with the CPU binaries of the installed build. The newest one runs on the
Python and the packages of the Docker image, which `make tools` installs.

A rig is built when a test first needs it. `python -m tests.support.rigs` prepares the newest now.
"""

import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

from adapter_server.bridge.contract.check import NEWEST, OLDEST
from tests.support.releases import PIP, RIGS, built, release
from tests.support.server import ASSUMED_PROOF, PYTHON

VERSIONS = (f"{OLDEST}.0", f"{NEWEST}.0")
IMAGE_PYTHON = RIGS / "image/bin/python"
_GPU_KERNELS = """
import os

if os.environ.get("RIG_GPU_LORA"):
    wrapper = "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"
    CpuPlatform.get_punica_wrapper = classmethod(lambda _: wrapper)
"""


def rig_environment(version, *, gpu_lora=False, proves=False):
    """With `gpu_lora`, LoRA runs on vLLM's GPU kernels, which take 16 bits only."""
    folders = [built(version, _build_vllm)]
    if version == VERSIONS[-1]:
        assert IMAGE_PYTHON.exists(), "run `make tools` first"
    else:
        folders.append(built("packages", _install_packages))
    return {
        **({PYTHON: str(IMAGE_PYTHON)} if version == VERSIONS[-1] else {}),
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        # In one cache, the releases would replace each other's notes on a model's class.
        "VLLM_CACHE_ROOT": str(folders[0] / "cache"),
        "TRITON_INTERPRET": "1",
        "VLLM_USE_V2_MODEL_RUNNER": "1",
        "RIG_GPU_LORA": "1" * gpu_lora,
        **({} if proves else ASSUMED_PROOF),
    }


def _install_packages(folder):
    pins = RIGS.parent / "requirements" / "rigs.txt"
    install = ["install", "--no-deps", "--no-compile", "--target", folder, "--requirement", pins]
    subprocess.run([*PIP, *install], check=True)


def _build_vllm(folder):
    version, package = folder.name, folder / "vllm"
    installed = Path(find_spec("vllm").origin).parent
    if version == VERSIONS[0]:
        shutil.copytree(installed, package)
    else:
        shutil.copytree(release(version), folder, ignore=shutil.ignore_patterns(".complete*"))
        for binary in installed.glob("*.so"):
            shutil.copy(binary, package)
        # vLLM picks its CPU platform by this suffix.
        metadata = folder / f"vllm-{version}.dist-info" / "METADATA"
        line = f"\nVersion: {version}"
        metadata.write_text(metadata.read_text().replace(line, f"{line}+cpu", 1))
    with (package / "triton_utils" / "importing.py").open("a") as importing:
        importing.write("\nHAS_TRITON = True\n")
    # A GPU schedules the next step while one runs, which vLLM turns off on a CPU.
    platform = package / "platforms" / "cpu.py"
    turns_off = "scheduler_config.async_scheduling = False"
    platform.write_text(platform.read_text().replace(turns_off, "pass") + _GPU_KERNELS)
    # The interpreter runs a kernel's programs one by one, and 62 of these 64 would have no work.
    tiles = package / "lora" / "ops" / "triton_ops" / "utils.py"
    tiles.write_text(tiles.read_text().replace("split_k = 64 if", "split_k = 2 if"))
    # The interpreter cannot run the kernel for `top_k` and `top_p`, so torch stands in for it.
    with (package / "v1" / "sample" / "ops" / "topk_topp_sampler.py").open("a") as sampler:
        sampler.write("\nHAS_TRITON = False\n")


if __name__ == "__main__":
    # Neither the rig nor the image's packages come compiled, and the first import compiles them.
    code = "import vllm.entrypoints.launchers.api_server.entry, vllm.v1.worker.cpu_worker, numba"
    env = os.environ | rig_environment(VERSIONS[-1]) | {"VLLM_LOGGING_LEVEL": "ERROR"}
    subprocess.run([IMAGE_PYTHON, "-c", code], env=env, check=True)
