"""The catalog's copy in memory, so that serving a request needs no query."""

from bisect import bisect, insort
from collections import Counter
from collections.abc import Collection, Mapping
from difflib import get_close_matches

from adapter_commons.catalog.records import Entry, Version
from adapter_commons.errors import NotFoundError, RequestError, quote
from adapter_commons.identity.adapter import Selection
from adapter_commons.identity.names import MAX_NAME_LENGTH

# Comparing a typo with every name would hold up the event loop on a large catalog.
_NEIGHBOURS = 16
# So would sorting them again after each change.
_SORTED_AT_ONCE = 1000


class Registry:
    def __init__(self, base_names: Collection[str]) -> None:
        self._base_names = base_names
        self._entries: dict[str, Entry] = {}
        # This process's own, which the catalog does not have.
        self._unlisted: dict[str, Entry] = {}
        self._references: Counter[str] = Counter()
        # Sorted.
        self.names: list[str] = []

    @property
    def entries(self) -> Mapping[str, Entry]:
        return self._entries

    def references(self, digest: str) -> bool:
        return digest in self._references

    def apply(self, changes: Mapping[str, Entry | None]) -> set[str]:
        """Returns the digests that lost their last version."""
        released, few = set(), len(changes) < _SORTED_AT_ONCE
        for name, entry in changes.items():
            if few and entry and name not in self._entries:
                insort(self.names, name)
            elif few and not entry and name in self._entries:
                del self.names[bisect(self.names, name) - 1]
            if old := self._entries.pop(name, None):
                released |= set(old.digests)
                self._references.subtract(old.digests)
            if entry:
                self._entries[name] = entry
                self._references.update(entry.digests)
        if not few:
            self.names = sorted(self._entries)
        return self._forget_unreferenced(released)

    def set_unlisted(self, name: str, entry: Entry) -> set[str]:
        """It resolves like any other. Returns the digests that lost their last version."""
        released = self._unlisted[name].digests if name in self._unlisted else []
        self._unlisted[name] = entry
        self._references.update(entry.digests)
        self._references.subtract(released)
        return self._forget_unreferenced(set(released))

    def is_unlisted(self, name: str) -> bool:
        return name in self._unlisted

    def _forget_unreferenced(self, released: set[str]) -> set[str]:
        unreferenced = {digest for digest in released if not self._references[digest]}
        for digest in unreferenced:
            del self._references[digest]
        return unreferenced

    def resolve(self, model: str) -> tuple[Version, ...]:
        """`model` is `name` or `name@version`, or a LoRA and a prompt adapter joined by `+`."""
        versions = tuple(self.version(part) for part in model.split("+", 2))
        if Selection.of(version.adapter for version in versions) is None:
            raise RequestError(
                f"{quote(model)} joins adapters of one kind; `+` joins one LoRA or embedding "
                "table and one soft prompt or prefix"
            )
        return versions

    def entry(self, name: str) -> Entry:
        if name in self._base_names:
            raise RequestError(f"{quote(name)} is the base model; name an adapter")
        if entry := self._entries.get(name) or self._unlisted.get(name):
            return entry
        near = self._near(name[:MAX_NAME_LENGTH])
        hint = f"did you mean {' or '.join(map(quote, near))}? " if near else ""
        raise NotFoundError(f"no model is named {quote(name)}; {hint}GET /v1/models lists them")

    def version(self, part: str) -> Version:
        name, pinned, number = part.partition("@")
        entry = self.entry(name)
        return entry.version(number) if pinned else entry.current

    def _near(self, name: str) -> list[str]:
        first = max(
            min(bisect(self.names, name) - _NEIGHBOURS // 2, len(self.names) - _NEIGHBOURS), 0
        )
        return get_close_matches(
            name, [*self._base_names, *self.names[first : first + _NEIGHBOURS]]
        )
