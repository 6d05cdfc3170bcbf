import os
import re
import subprocess
import sys

import pytest

from adapter_server import cli
from tests.support.hub import Hub, Reply
from tests.support.server import MODULE, run_cli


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


def test_the_client_needs_only_the_packages_that_it_declares():
    result = run_cli("apply", "--help", env={MODULE: "tests.support.client_only"})
    assert (result.returncode, result.stderr) == (0, "")


def test_a_missing_vllm_gives_the_fix():
    code = "import sys; sys.modules['vllm'] = None; from adapter_server.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", code, "serve", "m"], capture_output=True)
    assert result.stderr.startswith(b"adapter-server: vLLM is not installed; with an NVIDIA GPU")


def test_a_proxys_refusal_is_reported_with_its_status():
    with Hub() as proxy:
        proxy.fail("GET", [Reply(403, body=b"<html>Forbidden</html>")])
        result = run_cli("list", "--url", proxy.url)
    assert (result.returncode, "status 403" in result.stderr) == (3, True)


def test_the_commands_for_a_running_server_need_no_module_of_unix():
    code = (
        "import sys; sys.modules.update(resource=None, fcntl=None); import adapter_server.cli as c"
    )
    with Hub() as server:
        server.fail("GET", [Reply(200, body=b'{"data": []}')])
        command = [sys.executable, "-c", f"{code}; c.main()", "keys", "list", "--url", server.url]
        result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stderr, result.stdout[:8]) == ("", "No keys.")


@pytest.mark.parametrize("flags", [["--json"], []])
def test_output_into_a_closed_pipe_is_quiet(flags):
    reader, writer = os.pipe()
    os.close(reader)
    with Hub() as server, os.fdopen(writer) as closed:
        server.fail("GET", [Reply(200, body=b'{"data": []}')])
        command = [sys.executable, "-m", "adapter_server", "keys", "list", "--url", server.url]
        result = subprocess.run([*command, *flags], stdout=closed, stderr=subprocess.PIPE)
    assert (result.stderr, result.returncode) == (b"", 141)


@pytest.mark.parametrize("command", ["bench", "verify a --source b"])
def test_a_flags_key_comes_first_and_then_the_scoped_one(monkeypatch, command):
    for name in ("ADAPTER_SERVER_KEY", "VLLM_API_KEY", "ADAPTER_SERVER_ADMIN_KEY"):
        monkeypatch.setenv(name, name)
    assert cli._parser().parse_args(command.split()).key == "ADAPTER_SERVER_KEY"
    for flag in ("--key", "--api-key", "--admin-key"):
        assert cli._parser().parse_args([*command.split(), flag, "mine"]).key == "mine"
