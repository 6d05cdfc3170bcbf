"""Tenants with equal weights, exports that nobody reads, and a rollback that is sent twice."""

import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

from tests.support.server import run_cli


def test_equal_weights_tell_a_tenant_nothing(rival, new_tenant, llama_zoo):
    rival.ask("rival/secret").raise_for_status()
    client = (guesser := new_tenant("guesser")).client
    added = client.add_adapter("guesser/x", llama_zoo.loras["wide"])
    theirs = rival.client.get_adapter("rival/secret")
    assert (added.digest, added.residency, theirs.residency) == (theirs.digest, "disk", "device")
    assert client.list_adapters(loaded=True) == []
    guesser.ask("guesser/x").raise_for_status()
    assert client.get_adapter("guesser/x").residency == "device"
    assert client.list_replicas()[0].resident == ["guesser/x"]
    assert [s.versions for kind in client.list_slots().data for s in kind.held] == [["guesser/x@1"]]


def test_a_tenant_exports_again_after_it_has_abandoned_exports(server, acme, tmp_path):
    address = urlsplit(server.url)
    request = (
        f"GET /v1/exports/acme/bot HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {acme.key}\r\n\r\n"
    )
    with ExitStack() as stack:
        for _ in range(7):
            line = stack.enter_context(socket.create_connection((address.hostname, address.port)))
            line.sendall(request.encode())
    for at in range(20):
        folder = acme.client.export_adapter("acme/bot", tmp_path / str(at))
        assert (folder / "adapter_config.json").exists()


def test_the_command_and_the_client_may_repeat_a_rollback(server, new_tenant, llama_zoo):
    client = (tenant := new_tenant("retrier")).client
    for weights, activate in (("qv", True), ("wide", True), ("qv", False)):
        client.add_adapter("retrier/x", llama_zoo.loras[weights], activate=activate)
    client.update_adapter("retrier/x", traffic={2: 90, 3: 10})
    assert [client.rollback_adapter("retrier/x").version for _ in range(2)] == [2, 2]
    shown = run_cli("rollback", "retrier/x", "--url", server.url, "--key", tenant.key)
    assert "Serving retrier/x@2" in shown.stdout
    assert "nothing has changed" in " ".join((shown.stdout + shown.stderr).split())
    assert client.remove_adapter("retrier/x").dropped_versions == [1, 2, 3]
