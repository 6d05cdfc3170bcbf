"""A grammar's trial runs vLLM's own code, so it must work with that of each release."""

from types import SimpleNamespace

import msgspec
import pytest

from adapter_commons.sandbox.pool import Sandbox
from adapter_commons.sandbox.process import Prepared
from adapter_server.bridge.frontend.grammars.tokens import Tokens
from tests.contract.test_contract import KNOWN
from tests.support.releases import release

JOBS = "adapter_server.bridge.frontend.grammars.jobs"
BYTES = Tokens([*(bytes([at]) for at in range(256)), b"</s>"], special=[256], end=256)
TRAITS = SimpleNamespace(is_diffusion=False, is_fast=True, is_mistral=False, is_tekken=False)
BY_BACKEND = {
    "xgrammar": {"type": "string"},
    "guidance": {"type": "integer", "multipleOf": 7},
    "outlines": {"type": "object", "properties": {"a": {"type": "null"}}, "patternProperties": {}},
}


@pytest.mark.slow
@pytest.mark.parametrize("version", KNOWN)
def test_each_backend_is_chosen_and_measured(version, monkeypatch):
    monkeypatch.syspath_prepend(release(version))
    sandbox = Sandbox(keep=0)
    config = SimpleNamespace(
        backend="auto", disable_any_whitespace=False, disable_additional_properties=False
    )
    for backend, schema in BY_BACKEND.items():
        given = {"json": schema}
        assert sandbox.run(f"{JOBS}:validate", given, config, TRAITS, None)["_backend"] == backend
        tokens = Prepared(f"{JOBS}:vocabulary", (msgspec.msgpack.encode(BYTES), backend))
        size, _ = sandbox.run(f"{JOBS}:measure", given, config, backend, tokens, len(BYTES.texts))
        assert size > 1000
    assert version in sandbox.run(
        "inspect:getfile", Prepared("importlib:import_module", ("vllm.envs",))
    )
    sandbox.close()
