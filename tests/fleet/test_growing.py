"""One machine's backup becomes a fleet's store, and that fleet's backup a local one again."""

import shutil

import pytest

from adapter_commons.shared.opening import open_shared_store
from adapter_server import Client, RefusalError
from tests.support.server import wait_until
from tests.support.upkeep import assert_answers_as, files_with, storm
from tests.tenants.conftest import ADMIN_KEY, Tenant
from tests.upkeep.conftest import server_on
from tests.upkeep.test_backups import assert_is_a_moment_of, changing

pytestmark = pytest.mark.slow


def test_every_answer_survives_both_ways(fleet, postgres, s3, llama_zoo, folders, tmp_path):
    def backed_up_in_a_storm(admin, name):
        with storm(changing(admin, folders)) as made:
            wait_until(lambda: len(made) > 30)
            return admin.backup(tmp_path / name).path

    shutil.copytree(folders["twin-a"], tmp_path / "watched/acme/support")
    shutil.copytree(folders["twin-b"], tmp_path / "runs/new")
    (file := tmp_path / "adapters.yaml").write_text("adapters: {acme/new: {source: runs/new}}")
    shared = ["--store", fleet.url, "--catalog", fleet.catalog, "--cache-dir", tmp_path / "caches"]
    with server_on(llama_zoo, "--watch", tmp_path / "watched") as machine:
        admin = Client(machine.url, ADMIN_KEY)
        key = admin.create_key("acme", "acme/", "manage").key
        Client.restore(backed_up_in_a_storm(admin, "local.zip"), fleet.url, fleet.catalog)
        events = admin.list_events()
    with server_on(llama_zoo, *shared, env=s3.env) as replica:
        assert_is_a_moment_of(events, replica, llama_zoo)
        assert_answers_as(replica, "acme/support", llama_zoo, "twin-a")
        assert [each.action for each in Tenant(key, replica.url).client.apply(file).data] == ["add"]
        assert_answers_as(replica, "acme/new", llama_zoo, "twin-b")
        admin = Client(replica.url, ADMIN_KEY)
        digest = admin.get_adapter("acme/new").digest
        where = (fleet.url, fleet.catalog, str(llama_zoo.model), 1, tmp_path / "caches", 2**20)
        with open_shared_store(*where) as stopped:
            stopped.store.verify(digest)
        assert len(files_with(digest.encode(), tmp_path / "caches")) >= 4
        assert admin.purge("acme/", tmp_path / "usage.csv").unfinished == []
        assert not any(digest in file for file in fleet.weights())
        assert files_with(digest.encode(), tmp_path / "caches") == []
        Client.restore(backed_up_in_a_storm(admin, "shared.zip"), tmp_path / "back")
        events = admin.list_events()
        with postgres.stopped():
            wait_until(lambda: replica.metric("adapter_server_catalog_up") == 0)
            with pytest.raises(RefusalError, match="backup has failed: the catalog's database"):
                admin.backup(tmp_path / "none.zip")
    with server_on(llama_zoo, "--store", tmp_path / "back") as machine:
        assert_is_a_moment_of(events, machine, llama_zoo)
