"""Imports vLLM for the first time, or says in a few words why it cannot."""

import gc
import os
import re
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from packaging.version import Version

from adapter_commons.errors import StartupError
from adapter_server.bridge.contract.check import NEWEST, OLDEST, changed_terms, missing_imports
from adapter_server.bridge.contract.source import Source
from adapter_server.bridge.cpu_launch import ALLOCATOR
from adapter_server.terminal import error_console

_KNOWN = f"{OLDEST} to {NEWEST}"
_INSTALL = (
    f"with an NVIDIA GPU run: pip install 'vllm=={NEWEST}.*'; without one, run `make setup` in a "
    "clone of this project, or follow its docs/install.md"
)
# vLLM reads these as it is imported, and its worker processes inherit them.
_ENVIRONMENT_DEFAULTS = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # Longer than a load balancer keeps an idle connection. At vLLM's 5 seconds the server closes
    # first, and a request that is sent just then is lost.
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "620",
    # vLLM 0.32 compiles this sampler on first use, and dies on a machine without nvcc and ninja.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    # Notices that every start on a CPU prints once per process, and that no user can act on.
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TORCH_LOGS": "-torch._library.triton",
    "PYTHONWARNINGS": "ignore:`torch.distributed.reduce_op`,ignore:resource_tracker",
}


def thread_defaults() -> dict[str, str]:
    """vLLM's CPU build keeps a core for its front end, which halves a machine that has two.

    On shared cores, a thread that spins between two steps would hold up the scheduler.
    """
    if len(os.sched_getaffinity(0)) > 2:
        return {}
    spinning = {} if "OMP_WAIT_POLICY" in os.environ else {"GOMP_SPINCOUNT": "5000"}
    return {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0", **spinning}


def set_environment() -> None:
    for name, value in (_ENVIRONMENT_DEFAULTS | thread_defaults()).items():
        os.environ.setdefault(name, value)
    # vLLM looks for `ninja` on the path, which lacks it while the environment is not activated.
    folders = os.environ.get("PATH", os.defpath).split(os.pathsep)
    os.environ["PATH"] = os.pathsep.join(dict.fromkeys([*folders, sysconfig.get_path("scripts")]))
    # Our routes of those names are always there. vLLM's would load LoRAs unchecked.
    os.environ.pop("VLLM_ALLOW_RUNTIME_LORA_UPDATING", None)
    # With this, one adapter's overflow would end the engine.
    os.environ.pop("VLLM_RAISE_ON_LOGIT_NANS", None)


@cache
def import_vllm() -> None:
    set_environment()
    if find_spec("vllm") is None:
        raise StartupError(f"vLLM is not installed; {_INSTALL}")
    with uncollected():
        _check_release(_imported("vllm"))
        _imported("vllm.entrypoints.launchers.api_server.entry")
    if import_module("vllm.platforms").current_platform.is_cpu():
        for name, value in ALLOCATOR.items():
            os.environ.setdefault(name, value)


@contextmanager
def uncollected() -> Iterator[None]:
    """Imports make millions of objects that stay, and the collector would go over them often."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _imported(name: str) -> Any:
    try:
        return import_module(name)
    except Exception as error:  # A mismatched binary wheel can raise anything.
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise StartupError(
            f"vLLM is installed but fails to import ({cause}). If that names torchvision, "
            "torchaudio or torchcodec, uninstall those, or see docs/install.md. Otherwise "
            f"install vLLM again: {_INSTALL}"
        ) from error


def _check_release(vllm: Any) -> None:
    version, source = vllm.__version__, Source(Path(vllm.__file__).parent)
    if not re.match(r"\d", version) or Version(version).release < Version(OLDEST).release:
        raise StartupError(f"vLLM {version} is not supported, only {_KNOWN}; {_INSTALL}")
    is_newer = Version(version).release[:2] > Version(NEWEST).release
    if changes := changed_terms(source, version) + (missing_imports(source) if is_newer else []):
        raise StartupError(
            f"vLLM {version} is not supported, since {len(changes)} of the things that this server "
            f"relies on have changed. The first: {changes[0].rstrip('.')}; {_INSTALL}"
        )
    if is_newer:
        warning = (
            f"Warning: vLLM {version} is newer than the tested {_KNOWN}. It has all that this "
            "server relies on, so it serves if the self-check passes. Compare your adapters with "
            "PEFT through `adapter-server verify`."
        )
        error_console.print(warning, style="yellow", soft_wrap=True)
