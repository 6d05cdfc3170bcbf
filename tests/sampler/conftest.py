"""One server as an RL trainer wants it: transient loads, no dev mode, and no key."""

import pytest

from tests.support.server import ONE_PROCESS, SMALL_CACHE, Server

PAUSE_SECONDS, HF_TOKEN = 6, "hf_not_to_be_shown"


@pytest.fixture(scope="package")
def server(tiny_llama, tmp_path_factory):
    flags = [tiny_llama, "--served-model-name", "base", tiny_llama, "--dtype", "float32"]
    flags += ["--transient-loads", "--adapter-roots", tmp_path_factory.getbasetemp(), *SMALL_CACHE]
    flags += ["--max-pause-seconds", PAUSE_SECONDS, "--max-loras", 6, "--hf-token", HF_TOKEN]
    with Server([*flags, "--enable-prefix-adapters", "--enable-scale-out"], ONE_PROCESS) as server:
        yield server
        assert "Exception in ASGI" not in server.log
