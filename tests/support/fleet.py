"""Replicas' stores on one database and one bucket, without engines."""

from pathlib import Path

import psycopg

from adapter_commons.shared.opening import open_shared_store
from adapter_commons.sources.peft_layout import WEIGHTS_FILE
from tests.support.server import ROOT


class Fleet:
    def __init__(self, postgres, s3, stack):
        self.url, self.catalog = s3.new_prefix(), postgres.new_database()
        self._files, self._stack = s3.files, stack

    def replica(self, *, url=None, catalog=None, model="m", keep=5, cache_bytes=2**20):
        where = (url or self.url, catalog or self.catalog)
        return self._stack.enter_context(open_shared_store(*where, model, keep, None, cache_bytes))

    def sql(self, statement):
        with psycopg.connect(self.catalog) as db:
            db.execute(statement)

    def restore(self, name):
        stored = ROOT / "tests" / "stores" / name
        self.sql((stored / "catalog.sql").read_text())
        for file in filter(Path.is_file, (stored / "bucket").rglob("*")):
            key = file.relative_to(stored / "bucket")
            self._files.pipe_file(f"{self.url}/{key}", file.read_bytes())

    def let_the_grace_time_pass(self):
        self.sql("UPDATE copies SET keep_until = keep_until - 100")

    def weights(self):
        return [file for file in self._files.find(self.url) if file.endswith(WEIGHTS_FILE)]


def digest_of(entry):
    return entry.current.adapter.digest
