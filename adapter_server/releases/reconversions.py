"""Serves a version that was made for other base weights from a new conversion of its source.

Flags and the watched folder give their sources at every start. The catalog never hears of such a
conversion, so the version keeps its number and its files, and servers with different weights can
share a store.
"""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

from adapter_commons.catalog.records import Entry, Origin, Version
from adapter_commons.errors import quote
from adapter_commons.identity.adapter import Adapter
from adapter_commons.store.files import Store
from adapter_server.serving.base_weights import OTHER_WEIGHTS, BaseWeights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Reconversion:
    adapter: Adapter
    # No version in the catalog has its files, so only this keeps them from collection.
    holds: ExitStack


class Reconversions:
    def __init__(self, weights: BaseWeights, store: Store) -> None:
        self._weights, self._store = weights, store
        # By name, and then by the version's number.
        self._made: dict[str, dict[int, _Reconversion]] = {}

    def offer(self, entry: Entry, fresh: Adapter) -> bool:
        """`fresh` has just come from the name's flag or subfolder, and the caller holds its files.

        Returns whether any version of the catalog's `entry` is now served from it.
        """
        made = self._made.get(entry.name, {})
        open_versions = (v for v in entry.versions if v.number not in made)
        chosen = [v for v in open_versions if _is_source(fresh, v, entry) and self._needs(v, fresh)]
        for version in chosen:
            holds, adapter = ExitStack(), fresh
            for part in fresh.stored:
                holds.enter_context(self._store.hold(part.digest))
            if self._weights.are_new_to(version.adapter):
                adapter = replace(fresh, warnings=(*fresh.warnings, OTHER_WEIGHTS))
                line = "Adapter %s was converted again, for the base model's present weights"
                logger.warning(line, quote(str(version)))
            self._made.setdefault(entry.name, {})[version.number] = _Reconversion(adapter, holds)
        return bool(chosen)

    def served(self, entry: Entry) -> Entry:
        """The catalog's entry, as this server serves it."""
        if not (made := self._made.get(entry.name)):
            return entry
        return entry.with_versions(
            lambda v: replace(v, adapter=made[v.number].adapter) if v.number in made else v
        )

    def follow(self, changes: Mapping[str, Entry | None]) -> dict[str, Entry | None]:
        """Lets go of versions that have left the catalog. Returns the changes as `served`."""
        for name in changes.keys() & self._made.keys():
            entry, made = changes[name], self._made[name]
            for number in made.keys() - {v.number for v in (entry.versions if entry else ())}:
                made.pop(number).holds.close()
        return {name: entry and self.served(entry) for name, entry in changes.items()}

    def close(self) -> None:
        self.follow(dict.fromkeys(self._made))

    def _needs(self, version: Version, fresh: Adapter) -> bool:
        # The weights may have changed before any release recorded them.
        is_in_doubt = not version.adapter.stored[0].basis and self._weights.is_derived(fresh)
        # Other weights may come with a template or tokenizer of which the adapter's is no copy.
        is_in_doubt |= self._weights.are_new_to(version.adapter)
        differs = version.adapter.digest != fresh.digest
        return (is_in_doubt and differs) or bool(self._weights.problem(version.adapter))


def _is_source(fresh: Adapter, version: Version, entry: Entry) -> bool:
    """Whether the version was made from the same files as `fresh`."""
    # Until the API changes a name, its current version is what was given last.
    if entry.owner is not Origin.API and version == entry.current:
        return True
    old, new = version.adapter.stored[0].basis, fresh.stored[0].basis
    if old is None:
        return version.origin is not Origin.API and version.adapter.digest == fresh.digest
    return bool(old.source and new and old.source == new.source)
