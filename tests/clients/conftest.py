"""One server for this package, with both keys and 10,000 adapters."""

import sqlite3
from contextlib import closing

import pytest
from playwright.sync_api import expect

from adapter_commons.store.folder import open_store
from tests.support.browser import console
from tests.support.hub import Hub
from tests.support.server import CAN_PAUSE, SMALL_CACHE, Server
from tests.unit.test_store import add, canonical

ADMIN_KEY, API_KEY = "admin-secret", "client-secret"
MANY = 10_000
_COPIES = f"""
CREATE TEMP TABLE more AS WITH RECURSIVE numbers(n) AS
    (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {MANY - 1})
    SELECT printf('zoo/%04d', n) AS name FROM numbers;
INSERT INTO names SELECT name, 1, 1, 'api', NULL, 1, NULL, NULL, 1, NULL FROM more;
INSERT INTO adapter_versions
    SELECT more.name, number, digest, kind, peft_type, size_bytes, virtual_tokens,
    rank, warnings, origin, created_at, has_chat_template, made_from, parts, 0, traits,
    labels, source, added_by, comparison, mark, is_sealed
       FROM more, adapter_versions;
"""


@pytest.fixture
def page(browser, server):
    with console(browser, server.url, ADMIN_KEY) as page:
        expect(page.locator("#rows tr")).to_have_count(50)
        yield page


@pytest.fixture(scope="package")
def watched(tmp_path_factory):
    return tmp_path_factory.mktemp("watched")


@pytest.fixture(scope="package")
def server(llama_zoo, watched, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    with open_store(store, llama_zoo.model, 5) as folder:
        add(folder, "zoo/0000", canonical(1))
    with closing(sqlite3.connect(store / "catalog.sqlite")) as catalog:
        catalog.executescript(_COPIES)
    flags = [*llama_zoo.flags(), "--dtype", "float32", "--max-loras", 4, "--store", store]
    flags += ["--admin-key", ADMIN_KEY, "--api-key", API_KEY, "--watch", watched]
    flags += ["--adapter-roots", llama_zoo.folder, *SMALL_CACHE]
    flags += ["--middleware", "tests.support.middleware.echo_key", "--no-hub-sources"]
    # Generated sources that look like Hub ids go no further than this.
    with Hub() as hub, Server(flags, {"HF_ENDPOINT": hub.url, **CAN_PAUSE}, ADMIN_KEY) as server:
        yield server
        assert "Exception in ASGI" not in server.log
