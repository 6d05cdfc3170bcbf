"""Opens a store for a command, and not for a server."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from adapter_commons.errors import RequestError
from adapter_commons.shared.opening import base_model_in_bucket, open_shared_store
from adapter_commons.sources.bucket import SCHEME
from adapter_commons.store.folder import StoreFolder, base_model_of, open_store


@contextmanager
def open_anywhere(
    store: str | Path, catalog: str | None, new_for: str | None = None
) -> Iterator[StoreFolder]:
    """It upgrades no store, and makes one only for a restore, of the base model `new_for`."""
    if str(store).startswith(SCHEME) != bool(catalog):
        raise RequestError(
            "--catalog postgresql://... and --store s3://... work only together; give both, or a "
            "folder as --store"
        )
    options = {"may_upgrade": False, "to_restore": bool(new_for)}
    if not catalog:
        path = Path(store).expanduser()
        with open_store(path, new_for or base_model_of(path), 1, **options) as folder:
            yield folder
        return
    model = new_for or base_model_in_bucket(str(store))
    with (
        TemporaryDirectory() as cache,
        open_shared_store(str(store), catalog, model, 1, Path(cache), 0, **options) as own,
    ):
        yield own
