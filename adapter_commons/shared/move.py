"""Copies a local store into a shared one, with every version under its number, and its records."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from adapter_commons.catalog.records import Entry, History
from adapter_commons.errors import ConflictError, StartupError, naming_adapter, quote_some
from adapter_commons.identity.adapter import Adapter
from adapter_commons.shared.opening import open_shared_store
from adapter_commons.store.folder import base_model_of, open_store


def move_store(
    folder: Path, url: str, catalog_url: str, track: Callable[[list[str]], Iterable[str]]
) -> int:
    """Returns how many adapters it copied. A run that was cut short can be repeated."""
    model = base_model_of(folder)
    with ExitStack() as stack:
        local = stack.enter_context(open_store(folder, model, 1))
        if not local.alone:
            raise StartupError(f"a server still uses {folder}; stop it, so that no change is lost")
        cache = Path(stack.enter_context(TemporaryDirectory()))
        shared = stack.enter_context(open_shared_store(url, catalog_url, model, 1, cache, 0))
        ours, theirs = local.catalog.histories(), shared.catalog.histories()
        if first := local.catalog.starts.first():
            ours = {name: _with_bases(history, first) for name, history in ours.items()}
        if clashes := [n for n in ours.keys() & theirs.keys() if _clash(ours[n], theirs[n])]:
            raise StartupError(
                f"the shared store has other versions of {quote_some(clashes)}, and nothing was "
                "moved; remove those names from the local store, and add them afterwards"
            )
        new = sorted(ours.keys() - theirs.keys())
        for name in new:
            with naming_adapter(name):
                for digest in _digests(ours[name]):
                    local.store.verify(digest)
        try:
            shared.catalog.keys.adopt(local.catalog.keys.changes()[1])
        except ConflictError as error:
            raise StartupError(f"nothing was moved, since in the shared store {error}") from error
        shared.catalog.keys.note_uses(local.catalog.keys.uses())
        shared.catalog.admin_keys.adopt(local.catalog.admin_keys.read())
        shared.catalog.quotas.adopt(local.catalog.quotas.read().values())
        shared.catalog.events.adopt(local.catalog.events.read())
        shared.catalog.adopt_floors(local.catalog)
        shared.catalog.totals.write(local.catalog.totals.rows())
        for name in track(new):
            with ExitStack() as holds:
                for digest in _digests(ours[name]):
                    holds.enter_context(shared.store.hold(digest))
                    shared.remote.upload(digest, local.store.path(digest))
                shared.catalog.adopt(name, ours[name])
        shared.catalog.figures.adopt(local.catalog.figures)
        return sum(ours[name].kept is not None for name in new)


def _with_bases(history: History, first_weights: str) -> History:
    """The shared store may have started with other weights, and would assume those."""

    def recorded(adapter: Adapter) -> Adapter:
        if adapter.parts:
            return replace(adapter, parts=tuple(map(recorded, adapter.parts)))
        return replace(adapter, basis=adapter.basis_or(first_weights))

    if not (entry := history.kept):
        return history
    entry = entry.with_versions(lambda v: replace(v, adapter=recorded(v.adapter)))
    return replace(history, entry=entry) if history.entry else replace(history, hidden=entry)


def _digests(history: History) -> set[str]:
    return set(history.kept.digests if history.kept else ())


def _clash(ours: History, theirs: History) -> bool:
    """Whether `name` or some `name@3` of ours would come to mean something else."""
    if not ours.kept or not theirs.kept:
        return ours.kept is not None
    return not _meanings(ours.kept) <= _meanings(theirs.kept)


def _meanings(entry: Entry) -> set[tuple[object, str]]:
    pins = [*(version.number for version in entry.versions), *entry.release.aliases]
    current = [(None, entry.current.adapter.digest)] if entry.current else []
    return {*current, *((pin, entry.version(str(pin)).adapter.digest) for pin in pins)}
