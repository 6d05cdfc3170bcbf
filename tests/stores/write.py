"""Writes a local and a shared fixture with the code of each given commit.

    python -m tests.stores.write e5627a5:004 5861ffc:008 7eb47cb:010 09294cb:011 \
        1934815:012 2dde885:013 a34b0e5:014 727667d:015

Beside them goes `catalog-REVISION.json`: the commit, and all that its own code read in both stores.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.server import ROOT
from tests.support.services import RIGS, S3, Postgres

STORES = Path(__file__).parent


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


def write(commit, revision, postgres, s3, scratch):
    output("tar", "-xC", scratch, input=output("git", "archive", commit, cwd=ROOT))
    env = os.environ | s3.env | {"PYTHONPATH": scratch, "XDG_CACHE_HOME": scratch}

    def fill(*where):
        return json.loads(output(sys.executable, STORES / "fill.py", *where, env=env))

    local, shared = (STORES / f"{kind}format-1-catalog-{revision}" for kind in ("", "shared-"))
    for folder in (local, shared):
        shutil.rmtree(folder, ignore_errors=True)
    read = fill(local)
    (local / "catalog.reserve").unlink(missing_ok=True)
    url, catalog = s3.new_prefix(), postgres.new_database()
    assert fill(url, catalog) == read
    s3.files.get(url, str(shared / "bucket"), recursive=True)
    dump = output(RIGS / "postgresql/bin/pg_dump", "--inserts", "--no-owner", catalog, text=True)
    comments = ("--", "\\", "SET ", "SELECT pg_catalog")
    statements = [line for line in dump.splitlines() if line and not line.startswith(comments)]
    (shared / "catalog.sql").write_text("\n".join(statements) + "\n")
    lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in {"commit": commit, **read}.items())
    (STORES / f"catalog-{revision}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with Postgres() as postgres, S3() as s3:
        for release in sys.argv[1:]:
            with TemporaryDirectory() as scratch:
                write(*release.split(":"), postgres, s3, scratch)
