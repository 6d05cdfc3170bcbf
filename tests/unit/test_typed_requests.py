"""What a request to an admin route says is used or refused."""

import asyncio

import pytest

from adapter_commons.errors import RequestError
from adapter_server import Client
from adapter_server.http.body_shape import check_settings_shape
from tests.support.admin_app import admin_client, files_of
from tests.support.memory_workers import manager_in_memory
from tests.unit.test_nothing_lost import add
from tests.unit.test_store import canonical

A = "/v1/adapters/a"
FILES = [("files", each) for each in files_of(canonical(3)).items()]
TEMPLATE = ("chat_template", ("mine.jinja", "a"))


@pytest.mark.parametrize(
    ("method", "path", "request_", "words"),
    [
        ("DELETE", A, {"json": {"version": 1}}, "takes no body"),
        ("GET", "/v1/usage", {"json": {"since": "2030-01-01"}}, "go into the query: since"),
        ("PUT", A, {"files": FILES, "headers": {"If-None-Match": '"2-2-2"'}}, "only *"),
        ("PUT", A, {"files": [*FILES, TEMPLATE]}, "filename=chat_template.jinja"),
        ("PUT", A, {"files": FILES, "data": {"stage": "true"}}, "activate=false"),
        ("PATCH", f"{A}@1", {"json": {"aliases": {"prod": 2}}}, "only for labels"),
        ("GET", "/v1/events?name=a@1", {}, "leave out the @ part"),
        ("GET", "/v1/adapters?hidden=true&loaded=true", {}, "only one"),
    ],
)
def test_a_part_that_would_have_no_effect_is_refused(tmp_path, method, path, request_, words):
    async def run():
        async with manager_in_memory(tmp_path, keep=5) as (manager, _):
            await add(manager, 1)
            before, client = await add(manager, 2), admin_client(manager)
            reply = await client.request(method, path, **request_)
            assert (reply.status_code, words in reply.text) == (400, True), reply.text
            assert manager.catalog.histories()["a"].entry == before
            assert (await client.request("DELETE", A, json={})).is_success

    asyncio.run(run())


def test_a_key_that_is_given_twice_is_refused():
    with pytest.raises(RequestError, match="'activate' is given twice"):
        check_settings_shape(b'{"source": "a", "activate": false, "activate": true}')


def test_weights_in_memory_take_no_place_on_a_hub():
    with pytest.raises(RequestError, match="subfolder and revision"):
        Client("http://127.0.0.1:1").add_adapter("a", {}, config={}, revision="main")
