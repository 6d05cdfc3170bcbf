"""vLLM's releases as text, under `.rigs/releases/`."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

RIGS = Path(__file__).parents[2] / ".rigs"
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
# Renamed with each change to how a folder is built, so that older ones are built again.
_COMPLETE = ".complete-3"


def built(name, build):
    folder = RIGS / name
    # The tests with and without an engine run side by side, and may need the same folder.
    with FileLock(f"{folder}.lock"):
        if not (folder / _COMPLETE).exists():
            shutil.rmtree(folder, ignore_errors=True)
            build(folder)
            (folder / _COMPLETE).touch()
    return folder


def release(version):
    """The folder that holds the package `vllm` without its binaries, and its metadata."""
    return built(f"releases/{version}", _unpack_python_files)


def _unpack_python_files(folder):
    with TemporaryDirectory() as scratch:
        download = ["download", "--no-deps", "--only-binary", ":all:", "--dest", scratch]
        subprocess.run([*PIP, *download, f"vllm=={folder.name}"], check=True)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wanted = (".py", ".json", ".jinja", "METADATA")
            wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(wanted)])
