"""Ties a catalog to its place in a bucket, by an id that both of them hold."""

import json
import uuid

from sqlalchemy import Connection, select

from adapter_commons.catalog import schema
from adapter_commons.catalog.connections import Postgres
from adapter_commons.errors import StartupError
from adapter_commons.sources.bucket import Bucket
from adapter_commons.store.folder import FORMAT, MARKER, read_marker

# It stands before an id in the catalog until the bucket is known to have that id too.
_PROPOSED = "?"


def pair(database: Postgres, bucket: Bucket, url: str, model: str) -> str:
    """The store's id. Replicas that start together take turns in each transaction.

    The catalog has a new id before the bucket does, so a run that is cut short can be repeated.
    """
    with database.transaction(long=True) as db:
        if _recorded(db).startswith(_PROPOSED) and not bucket.entries():
            _record(db, _PROPOSED + uuid.uuid4().hex)
    with database.transaction(long=True) as db:
        recorded = _recorded(db)
        store_id, is_new = recorded.removeprefix(_PROPOSED), recorded.startswith(_PROPOSED)
        if MARKER not in (found := bucket.entries()):
            if not is_new:
                raise StartupError(
                    f"this catalog's files are not at {url}; give the --store that has them"
                )
            if found or not store_id:
                raise StartupError(f"{url} is neither empty nor a store; give --store a new prefix")
            _write_marker(bucket, url, model, store_id)
        _check_marker(bucket, url, model, store_id)
        if is_new:
            _record(db, store_id)
    return store_id


def _recorded(db: Connection) -> str:
    return db.scalar(select(schema.bucket.c.store_id)) or _PROPOSED


def _record(db: Connection, store_id: str) -> None:
    db.execute(schema.bucket.delete())
    db.execute(schema.bucket.insert().values(store_id=store_id))


def _write_marker(bucket: Bucket, url: str, model: str, store_id: str) -> None:
    marker = {"format": FORMAT, "base_model": model, "id": store_id}
    try:
        bucket.write(MARKER, json.dumps(marker).encode())
    except FileNotFoundError as error:
        raise StartupError(f"the bucket of {url} does not exist; create it") from error


def _check_marker(bucket: Bucket, url: str, model: str, store_id: str) -> None:
    if not (marked := read_marker(bucket.read(MARKER), url, model).get("id")):
        raise StartupError(
            f"{url} is a plain copy of a local store; use `adapter-server move-store` and a new "
            "prefix"
        )
    if marked != store_id:
        raise StartupError(
            f"{url} belongs to another catalog; give that --catalog, or a new prefix"
        )
