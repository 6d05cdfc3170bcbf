import re
import subprocess
import sys

import pytest

from tests.support.hub import Hub, Reply
from tests.support.server import run_cli


@pytest.mark.parametrize("command", [[], ["serve"], ["demo"], ["add"], ["bench"]])
def test_help_imports_neither_torch_nor_vllm(command):
    result = run_cli(*command, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0
    assert result.stdout.startswith("usage: adapter-server")
    imported = re.findall(r"\| +(\w+)", result.stderr)
    assert "argparse" in imported
    assert not {"torch", "vllm"} & set(imported)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("__version__ = '0.9.2'", "vLLM 0.9.2 is not supported"),
        ("__version__ = '0.99.0rc1+cpu'", "vLLM 0.99.0rc1+cpu is not supported"),
        ("raise RuntimeError('operator torchvision::nms does not exist')", "torchvision::nms"),
    ],
)
def test_a_wrong_or_broken_vllm_gives_the_fix(tmp_path, source, words):
    (tmp_path / "vllm.py").write_text(source)
    result = run_cli("demo", env={"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 1
    (message,) = result.stderr.splitlines()
    assert words in message
    assert "pip install" in message


def test_a_missing_vllm_gives_the_fix():
    code = "import sys; sys.modules['vllm'] = None; from adapter_server.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", code, "serve", "m"], capture_output=True)
    assert result.stderr.startswith(b"adapter-server: vLLM is not installed; with an NVIDIA GPU")


def test_a_proxys_refusal_is_reported_with_its_status():
    with Hub() as proxy:
        proxy.fail("GET", [Reply(403, body=b"<html>Forbidden</html>")])
        result = run_cli("list", "--url", proxy.url)
    assert (result.returncode, "status 403" in result.stderr) == (3, True)
