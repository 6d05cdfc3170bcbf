"""The catalog's copy in memory, so that serving a request needs no query."""

import hashlib
import random
from bisect import bisect, bisect_left, insort
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from itertools import accumulate, filterfalse

from adapter_commons.catalog.entries import Entries
from adapter_commons.catalog.records import NO_RELEASE, Entry, Version
from adapter_commons.errors import ForbiddenError, NotFoundError, RequestError, quote
from adapter_commons.identity.adapter import versions_in
from adapter_commons.identity.callers import ANONYMOUS, Caller
from adapter_commons.identity.names import MAX_NAME_LENGTH

# Comparing a typo with every name would hold up the event loop on a large catalog.
_NEIGHBOURS = 16
# So would sorting them again after each change.
_SORTED_AT_ONCE = 1000


class Registry:
    def __init__(self, base_names: Collection[str]) -> None:
        self._base_names = base_names
        self._entries = Entries()
        # Of the entries that are not packed.
        self._references: Counter[str] = Counter()
        # Sorted.
        self.names: list[str] = []
        self.kept_loaded: set[str] = set()
        self.rolling_out: set[str] = set()
        self.shared: set[str] = set()

    @property
    def entries(self) -> Mapping[str, Entry]:
        return self._entries

    def fill_in(self, entries: Entries, newer: Iterable[str]) -> None:
        """Takes the whole catalog. It keeps what it knows of the `newer` names, which include all
        that it has. Those that are `released` must then be applied.
        """
        for name in newer:
            entries.pop(name, None)
        entries.update(self._entries)
        self._entries, self.names = entries, sorted(entries)

    def sizes_under(self, prefix: str) -> list[tuple[str, int]]:
        return [(name, self._entries.size_bytes(name)) for name in self.names_under(prefix)]

    def names_under(self, prefix: str) -> list[str]:
        return self.names[slice(*self._span(prefix))]

    def usable_by(self, caller: Caller) -> list[str]:
        """The caller's own names, and then the shared ones."""
        return [*self.names_under(caller.prefix), *sorted(filterfalse(caller.sees, self.shared))]

    def count_under(self, prefix: str) -> int:
        start, end = self._span(prefix)
        return end - start

    def references(self, digest: str) -> bool:
        return self._references[digest] > 0 or any(self._entries.packed_with(digest))

    def likely_holders(self, names: Iterable[str], digests: Iterable[str]) -> list[str]:
        """Those of `names` that may need one of these stored adapters. It unpacks none."""
        entries = self._entries
        holders = {name for digest in digests for name in entries.packed_with(digest)}
        return [name for name in names if name in holders or not entries.is_packed(name)]

    def apply(self, changes: Mapping[str, Entry | None]) -> set[str]:
        """Returns the digests that lost their last version."""
        released, few = set(), len(changes) < _SORTED_AT_ONCE
        for name, entry in changes.items():
            if few and entry and name not in self._entries:
                insort(self.names, name)
            elif few and not entry and name in self._entries:
                del self.names[bisect(self.names, name) - 1]
            release = entry.release if entry else NO_RELEASE
            for chosen, belongs in (
                (self.kept_loaded, release.keep_loaded),
                (self.rolling_out, release.running_rollout),
                (self.shared, release.shared),
            ):
                (chosen.add if belongs else chosen.discard)(name)
            was_counted = not self._entries.is_packed(name)
            if old := self._entries.pop(name, None):
                released |= set(old.digests)
                self._references.subtract(old.digests if was_counted else ())
            if entry:
                self._entries[name] = entry
                self._references.update(entry.digests)
        if not few:
            self.names = sorted(self._entries)
        for digest in released:
            if not self._references[digest]:
                del self._references[digest]
        return set(filterfalse(self.references, released))

    def resolve(
        self, model: str, caller: Caller = ANONYMOUS, user: str | None = None
    ) -> tuple[Version, ...]:
        """`model` is `name`, `name@N` or `name@alias`, or two of those joined by `+`."""
        parts = model.split("+", 2)
        return tuple(self._for_request(part, caller, user) for part in parts)

    def splits_of(self, model: str) -> dict[str, int]:
        """`Release.split` of each name in `model` whose version a split chooses."""
        entries = filter(None, map(self._entries.get, model.split("+", 2)))
        return {entry.name: entry.release.split for entry in entries if entry.release.traffic}

    def check_reads(self, name: str, caller: Caller) -> None:
        if not caller.sees(name):
            self.check_manages(name, caller)

    def check_manages(self, name: str, caller: Caller) -> None:
        if name in self.shared:
            caller.check_may_touch_shared(name)
        caller.check_sees(name)

    def entry(self, name: str, caller: Caller = ANONYMOUS) -> Entry:
        if name in self._base_names:
            raise RequestError(f"{quote(name)} is the base model; name an adapter")
        self.check_reads(name, caller)
        if entry := self._entries.get(name):
            return entry
        near = self._near(name[:MAX_NAME_LENGTH], caller.prefix)
        hint = f"did you mean {' or '.join(map(quote, near))}? " if near else ""
        raise NotFoundError(f"no model is named {quote(name)}; {hint}GET /v1/models lists them")

    def version(self, part: str, caller: Caller = ANONYMOUS) -> Version:
        """A bare name stands for its current version, even during a split."""
        name, pinned, pin = part.partition("@")
        entry = self.entry(name, caller)
        return entry.version(pin) if pinned else entry.require_current()

    def weights(self, part: str, caller: Caller) -> Version:
        """As `version`, for an export, a merge or a stored pair."""
        version = self.version(part, caller)
        self.check_manages(version.name, caller)
        if caller.key and self.is_sealed(version):
            raise ForbiddenError(
                f"{quote(str(version))} was made from a shared adapter, so only the admin key may "
                "export, merge or compose it; name it in a request's `model`"
            )
        return version

    def is_sealed(self, version: Version) -> bool:
        """Whether it has weights of a name that is shared, or that was when they were taken."""
        waiting, seen = [str(version)], set()
        while waiting and self.shared:
            name, _, number = (part := waiting.pop()).partition("@")
            if name in self.shared:
                return True
            if part not in seen and (entry := self._entries.get(name)):
                seen.add(part)
                kept = (each for each in entry.versions if str(each.number) == number)
                waiting += (part for each in kept for part in versions_in(each.adapter.made_from))
        return version.is_sealed

    def _lent(self, part: str) -> Version:
        """Other tenants get a shared name's candidates only by an alias or a split."""
        name, pinned, pin = part.partition("@")
        entry = self._entries[name]
        if not pinned and entry.current:
            return entry.current
        number = str(entry.release.aliases.get(pin, pin))
        for version in entry.versions:
            is_released = not version.is_staged or version.number in entry.in_service
            if is_released and str(version.number) == number:
                return version
        raise NotFoundError(f"no shared version is named {quote(part)}; GET /v1/models lists names")

    def _for_request(self, part: str, caller: Caller, user: str | None) -> Version:
        name, entry = part.partition("@")[0], self._entries.get(part)
        is_lent = name in self.shared and not caller.sees(name)
        version = self._lent(part) if is_lent else self.version(part, caller)
        return _drawn(entry, user) if entry and entry.release.traffic else version

    def _span(self, prefix: str) -> tuple[int, int]:
        """Names are ASCII."""
        return bisect_left(self.names, prefix), bisect_left(self.names, prefix + "\x7f")

    def _near(self, name: str, prefix: str) -> list[str]:
        start, end = self._span(prefix)
        first = max(min(bisect(self.names, name) - _NEIGHBOURS // 2, end - _NEIGHBOURS), start)
        neighbours = self.names[first : min(first + _NEIGHBOURS, end)]
        return get_close_matches(name, [*self._base_names, *neighbours])


def _drawn(entry: Entry, user: str | None) -> Version:
    """A user has a fixed point from 0 to 100, so a share that grows keeps the users that it had."""
    point = random.random()
    if user:
        digest = hashlib.sha256(f"{entry.name} {user}".encode(errors="replace")).digest()
        point = int.from_bytes(digest[:6]) / 2**48
    numbers, shares = zip(*sorted(entry.release.traffic.items()), strict=True)
    return entry.version(numbers[bisect(list(accumulate(shares))[:-1], 100 * point)])
