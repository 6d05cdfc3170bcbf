"""Opens the folder that holds the store and the catalog: its place, format and base model."""

import fcntl
import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_data_path

from adapter_commons.catalog.database import Catalog
from adapter_commons.catalog.snapshots import check_no_restore_is_pending
from adapter_commons.errors import StartupError
from adapter_commons.store.disk import locked, move_durably
from adapter_commons.store.files import FILES, Fault, Store, fault_of
from adapter_commons.store.packed import is_packed_copy

FORMAT = 1
MARKER = "store.json"


@dataclass(frozen=True)
class StoreFolder:
    path: Path
    store: Store
    catalog: Catalog
    # Whether no other server had it open when this one came.
    alone: bool
    base_model: str

    def has_other_servers(self) -> bool:
        return not self.alone

    @contextmanager
    def originals(self, digest: str) -> Iterator[tuple[Path, Fault | None]]:
        """The store's own files, never a cache's copy, and what is wrong with them."""
        with self.store.hold(digest):
            yield self.store.path(digest), fault_of(self.store.path(digest), digest)

    def place(self, digest: str) -> str:
        """Where the store keeps those files, for a person."""
        return f"adapters/{digest}"

    def put_back(self, digest: str, staged: Path) -> None:
        """They stay long enough for a restore to make their versions."""
        self.store.put_files(digest, staged)

    def delete(self, digests: Iterable[str]) -> list[str]:
        """Deletes at once those that nothing refers to. Returns those that are held."""
        return [d for d in digests if not self.store.collect(d, self.catalog.is_referenced)]

    def strays(self, needed: Collection[str]) -> set[str]:
        """The places of what lies among the adapters for no reason. `needed` may be out of date."""
        found, digests = set(), self.store.digests()
        for entry in (self.path / "adapters").iterdir():
            name = entry.name
            if name in needed:
                extras = (file.name for file in entry.glob("*") if not is_packed_copy(file.name))
                found |= {f"adapters/{name}/{extra}" for extra in extras if extra not in FILES}
            elif name not in digests or not (
                self.catalog.is_referenced(name) or self.store.is_held(name)
            ):
                found.add(f"adapters/{name}")
        return {place.encode(errors="replace").decode() for place in found}

    def clear_idle_caches(self) -> None:
        """A local store has no cache."""


@contextmanager
def open_store(
    chosen: Path | None,
    model: str,
    keep_versions: int,
    *,
    may_upgrade: bool = True,
    to_restore: bool = False,
) -> Iterator[StoreFolder]:
    """`chosen` may be shared with other servers. The default folder is never shared by accident.

    While it is open `to_restore`, all others wait.
    """
    model = model_identity(model)
    path = (chosen or default_path(model)).expanduser().resolve()
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            # Servers open the folder one at a time. Each then holds `running` until it stops.
            with ExitStack() as opening:
                (stack if to_restore else opening).enter_context(locked(path, fcntl.LOCK_EX))
                _check_marker(path, model)
                running = path / "running.lock"
                running.touch()
                with locked(running, fcntl.LOCK_EX | fcntl.LOCK_NB) as alone:
                    if not alone and not chosen:
                        raise StartupError(
                            "another server of this base model is running; give --store DIR for "
                            f"adapters of its own, or --store {path} to share that server's"
                        )
                stack.enter_context(locked(running, fcntl.LOCK_SH))
                store, catalog = Store(path), Catalog(path / "catalog.sqlite", keep_versions)
                stack.callback(catalog.close)
                # A new catalog beside stored adapters would have them all collected.
                catalog.migrate(may_create=not store.digests(), may_upgrade=alone and may_upgrade)
                if not to_restore:
                    check_no_restore_is_pending(catalog.database, str(path))
                store.clear_scratch()
        except OSError as error:
            raise StartupError(
                f"the store {path} cannot be opened ({error.strerror}); give another --store"
            ) from error
        yield StoreFolder(path, store, catalog, alone, model)


def model_identity(model: str) -> str:
    return str(Path(model).resolve()) if Path(model).is_dir() else model


def base_model_of(path: Path) -> str:
    try:
        return str(read_marker((path / MARKER).read_bytes(), str(path), None)["base_model"])
    except OSError as error:
        raise StartupError(
            f"{path} is no store ({error.strerror}); give the folder that `serve` names at start-up"
        ) from error


def default_path(model: str) -> Path:
    """`model` is a `model_identity`."""
    readable = re.sub(r"[^\w.-]", "_", Path(model).name)[:64]
    unique = hashlib.sha256(model.encode()).hexdigest()[:12]
    return user_data_path("adapter-server") / f"{readable}-{unique}"


def _check_marker(path: Path, model: str) -> None:
    marker = path / MARKER
    if not marker.exists():
        # Collection deletes what it does not know, so never move into somebody's folder.
        if any(not file.name.startswith((".", "lost+found")) for file in path.iterdir()):
            raise StartupError(f"{path} is neither empty nor a store; give --store a new folder")
        staged = path / f".{MARKER}"
        staged.write_text(json.dumps({"format": FORMAT, "base_model": model}))
        move_durably(staged, marker)
    read_marker(marker.read_bytes(), str(path), model)


def read_marker(content: bytes, store: str, model: str | None) -> dict[str, object]:
    """Refuses a store of another format, or of another base model than `model`."""
    try:
        recorded: dict[str, object] = json.loads(content)
        version, made_for = recorded["format"], recorded["base_model"]
    except (ValueError, KeyError, TypeError) as error:
        raise StartupError(f"{store}/{MARKER} is damaged; restore it from a backup") from error
    if version != FORMAT:
        raise StartupError(
            f"{store} has store format {version} but this release reads {FORMAT}; upgrade it"
        )
    if model and made_for != model:
        raise StartupError(
            f"{store} holds adapters for {made_for!r}, not {model!r}; give another --store or, if "
            f"the weights are the same, change base_model in {store}/{MARKER}"
        )
    return recorded
