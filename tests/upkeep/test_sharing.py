"""A name that the operator shares with every tenant."""

import pytest

from adapter_commons.errors import ForbiddenError, NotFoundError
from tests.support.parity import random_tokens
from tests.support.upkeep import PROMPT, assert_answers_as


@pytest.fixture(scope="module")
def tenants(admin, new_tenant, folders):
    admin.add_adapter("house", folders["patterned"])
    admin.add_adapter("house", folders["wide"], activate=False)
    admin.update_adapter("house", shared=True)
    admin.add_adapter("private", folders["qv"])
    made = [new_tenant(name) for name in ("east", "west")]
    made[0].client.add_adapter("east/tone", folders["short"])
    made[0].client.add_adapter("east/lora", folders["qv"])
    return made


def test_every_tenant_uses_one_copy_alone_and_in_a_pair(server, admin, tenants, llama_zoo):
    east, west = tenants
    assert_answers_as(server, "house", llama_zoo, "patterned")
    assert_answers_as(server, "house+east/tone", llama_zoo, "patterned+short")
    loads = server.metric('adapter_server_load_seconds_count{adapter="house"}')
    for tenant, model in ((east, "house"), (west, "house@1"), (east, "house+east/tone")):
        theirs = tenant.ask(model, PROMPT, temperature=0, logprobs=1, max_tokens=6).json()
        ours = server.complete(model, PROMPT)["choices"][0]["logprobs"]["token_logprobs"]
        assert theirs["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(ours, abs=1e-4)
    assert server.metric('adapter_server_load_seconds_count{adapter="house"}') == loads == 1
    assert [(row.key, row.model) for row in west.client.list_usage()] == [("west", "house@1")]
    listed = [card["id"] for card in west.http.get("/v1/models").json()["data"]]
    assert "house" in listed and not {"private", "east/tone"} & set(listed)
    for model in ("house+east/tone", "private", "house@2", "house@9"):
        assert west.ask(model).status_code == 404


def test_tenants_share_no_cache_through_it(tenants):
    prompt = random_tokens("shared", 300)
    cached = [
        tenant.ask("house", prompt).json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        for tenant in (*tenants, tenants[0])
    ]
    assert cached[:2] == [0, 0] and cached[2] > 0


def test_no_tenant_changes_it_or_reads_its_weights(admin, tenants, folders, tmp_path):
    east = tenants[0].client
    admin.add_adapter("east/lent", folders["wide"])
    admin.compose_adapters("east/before", "east/lent", "east/tone")
    east.merge_adapters("east/once", {"east/lent": 1})
    east.merge_adapters("east/twice", {"east/once": 1})
    admin.update_adapter("east/lent", shared=True)
    with pytest.raises(NotFoundError, match="shared"):
        east.send_feedback(tenants[0].ask("east/lent").json()["id"], 1)
    admin.compose_adapters("east/pair", "house", "east/tone")
    admin.merge_adapters("mixed", {"house": 1})
    admin.merge_adapters("east/mixed", {"mixed": 1, "east/lora": 1})
    for name in ("house", "east/lent"):
        for forbidden in (
            lambda name: east.add_adapter(name, folders["qv"]),
            lambda name: east.update_adapter(name, labels={"a": "b"}),
            lambda name: east.update_adapter(name, shared=False),
            lambda name: east.start_rollout(name, 2),
            east.rollback_adapter,
            east.remove_adapter,
        ):
            with pytest.raises(ForbiddenError):
                forbidden(name)
    for name in (
        "house",
        "house@1",
        "east/lent",
        "east/mixed",
        "east/pair",
        "east/before",
        "east/twice",
    ):
        for reading in (
            lambda name: east.export_adapter(name, tmp_path / "out"),
            lambda name: east.export_adapter(name, tmp_path / "out", part="weights"),
            lambda name: east.merge_adapters("east/copy", {name: 1}),
            lambda name: east.compose_adapters("east/copy", name, "east/tone"),
        ):
            with pytest.raises(ForbiddenError, match="shared"):
                reading(name)
    with pytest.raises(ForbiddenError, match="ask the admin"):
        east.update_adapter("east/lora", shared=True)
    assert tenants[0].ask("east/pair").is_success
    assert admin.export_adapter("house", tmp_path / "house").is_dir()
    admin.remove_adapter("east/lent")


def test_no_tenants_feedback_counts_for_it(tenants):
    east = tenants[0]
    reply = east.ask("house+east/tone").json()
    assert east.client.send_feedback(reply["id"], 0).model == "east/tone@1"


def test_sharing_ends_at_once(cli, admin, tenants, folders):
    admin.add_adapter("brief", folders["short"])
    assert "shared" in cli("share", "brief").stdout
    assert tenants[1].ask("brief").is_success
    cli("share", "brief", "--off")
    assert tenants[1].ask("brief").status_code == 404
