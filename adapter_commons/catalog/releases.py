"""The rules of a name's versions. Each function gives the entry that a change leaves."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import isclose
from typing import TypeVar

from adapter_commons.catalog.records import STAGED, Entry, History, Origin, Version
from adapter_commons.catalog.requests import MAX_ALIASES, MAX_LABELS, Arrival, Update
from adapter_commons.errors import ConflictError, RequestError, quote
from adapter_commons.identity.adapter import Adapter

ValueT = TypeVar("ValueT")


def added(
    history: History,
    new: Version,
    fingerprint: str | None,
    arrival: Arrival,
    keep: int,
    first_weights: str,
) -> History:
    """`keep` versions stay, beside those that are staged, aliased or in a split.

    `first_weights` are those of `Starts.first`.
    """
    entry, last = history.kept, history.last_version
    if history.hidden and not arrival.activate:
        entry = _withdrawn(history.hidden)
    present = entry and (entry.current if arrival.activate else _newest_candidate(entry))
    given_before = fingerprint and history.fingerprint == fingerprint
    is_same = present and stands_for(present.adapter, new.adapter, first_weights)
    if not (entry and present and (given_before or is_same)):
        entry = _with_version(entry, new, keep, activate=arrival.activate)
        present, last = new, new.number
    elif arrival.activate and new.origin is Origin.API and entry.release.traffic:
        entry = _at(entry, present.number)
    if new.mark and is_same:
        entry = _with(entry, replace(entry.version(present.number), mark=new.mark))
    owner = Origin.API if entry.owner is Origin.API else new.origin
    entry = replace(_labelled(entry, present.number, arrival.labels), owner=owner)
    return History(entry, last, fingerprint or history.fingerprint, None, history.edition)


def _withdrawn(hidden: Entry) -> Entry:
    """Staging makes nothing live, so the version that was current becomes a candidate too."""
    if current := hidden.current:
        hidden = _with(_unlinked(hidden, current.number), replace(current, replaced=STAGED))
    release = replace(hidden.release, traffic={}, is_rolled_back=False)
    return replace(hidden, current=None, release=release)


def _newest_candidate(entry: Entry) -> Version | None:
    """A version that was left behind may be pushed out, so it cannot stand for a staged one."""
    newest = entry.versions[-1]
    return newest if newest.is_staged or newest == entry.current else None


def stands_for(old: Adapter, new: Adapter, first_weights: str) -> bool:
    """The same content is still a new version if it is for other base weights."""
    olds, news = ([part.basis_or(first_weights) for part in each.stored] for each in (old, new))
    return old.digest == new.digest and all(
        was.weights == now.weights and (was.is_derived or not now.is_derived)
        for was, now in zip(olds, news, strict=True)
    )


def _with_version(entry: Entry | None, version: Version, keep: int, *, activate: bool) -> Entry:
    if entry and not activate:
        _check_may_stage(entry, keep)
    staged = replace(version, replaced=STAGED)
    dropped = surplus(entry, keep, activate=activate) if entry else []
    entry = entry or Entry(None, (), version.origin)
    entry = replace(entry, versions=(*entry.versions, staged))
    return without(promoted(entry, version.number) if activate else entry, dropped)


def _check_may_stage(entry: Entry, keep: int) -> None:
    """No candidate is ever pushed out, so only this bounds their number."""
    aliased = entry.release.aliases.values()
    waiting = [v.number for v in entry.versions if v.is_staged and v.number not in aliased]
    if len(waiting) >= keep:
        raise ConflictError(
            f"{quote(entry.name)} has the staged versions {quote(waiting)}, and --keep-versions "
            f"allows no more; promote one, or remove one such as '{entry.name}@{waiting[0]}'"
        )


def surplus(entry: Entry, keep: int, *, activate: bool) -> list[Version]:
    """The versions that one more would push out. Staging spares the way back too."""
    current, release = entry.current, entry.release
    spared = {*release.aliases.values()} if activate else entry.in_service
    spared |= {version.number for version in entry.versions if version.is_staged}
    way_back = entry.before(current) if current and not activate else None
    counted = [v for v in entry.versions if v is current or v.number not in spared]
    by_worth = sorted(counted, key=lambda v: (v is current, v is way_back, v.number), reverse=True)
    return [version for version in by_worth[keep - 1 :] if version.number not in spared]


def promoted(entry: Entry, number: int) -> Entry:
    """A rollback then leads to the version that is current now."""
    target, current = entry.version(number), entry.current
    if target is not current:
        entry = _unlinked(entry, number)
        entry = _with(entry, replace(target, replaced=current.number if current else 0))
    return _at(entry, number)


def rolled_back(entry: Entry, number: int | None) -> Entry:
    """The versions that it leaves behind are rejected: no later rollback returns to them."""
    target, step, passed = entry.rollback_target(number), entry.current, set()
    while step and step.number not in passed:
        passed.add(step.number)
        step = entry.before(step)
    is_older = entry.current and target.number < entry.current.number and not target.is_staged
    is_back = is_older or target.number in passed
    if target is entry.current and not entry.release.traffic:
        return entry
    if not is_back:
        return promoted(entry, target.number)
    return _at(entry, target.number, is_rolled_back=True)


def retired(entry: Entry, pin: str) -> Entry | None:
    """None if that was its only version."""
    version, release = entry.version(pin), entry.release
    aliases = [alias for alias, number in release.aliases.items() if number == version.number]
    uses = {
        "is current; promote another version": version is entry.current,
        f"has the aliases {aliases}; move or remove them": aliases,
        "is in a split; end the split": version.number in release.traffic,
    }
    for use in filter(uses.get, uses):
        raise ConflictError(f"{quote(str(version))} {use} first")
    return without(entry, [version]) if entry.versions[1:] else None


def updated(entry: Entry, update: Update, pin: str | None = None) -> Entry:
    """`pin` names the version that gets the labels."""
    if pin and not update.labels:
        raise RequestError("the @ part of the name is only for labels; leave it out")
    labelled_version = entry.version(pin) if pin else None
    if update.current:
        entry = promoted(entry, update.current)
    aliases = _edited(entry.release.aliases, update.aliases, MAX_ALIASES, "aliases")
    for number in aliases.values():
        entry.version(number)
    if "traffic" in update.model_fields_set:
        entry = _with_traffic(entry, update)
    entry = replace(entry, release=replace(entry.release, aliases=aliases, **update.switches))
    if not update.labels:
        return entry
    return _labelled(entry, (labelled_version or entry.require_current()).number, update.labels)


def _labelled(entry: Entry, number: int, labels: Mapping[str, str | None]) -> Entry:
    version = entry.version(number)
    edited = _edited(version.labels, labels, MAX_LABELS, "labels on a version")
    return _with(entry, replace(version, labels=edited))


def _with_traffic(entry: Entry, update: Update) -> Entry:
    """A version that gets all the traffic is in no split. It is the current one."""
    traffic = _split(entry, update.traffic) if update.traffic else {}
    if len(traffic) > 1:
        return replace(entry, release=replace(entry.release, traffic=traffic, is_rolled_back=False))
    for number in traffic:
        if update.current not in (None, number):
            raise RequestError(
                f"all the traffic for version {number} makes it current, but `current` is "
                f"{update.current}; give only one of the two"
            )
        return promoted(entry, number)
    return replace(entry, release=replace(entry.release, traffic={}))


def _split(entry: Entry, shares: Mapping[int, int | float]) -> dict[int, int | float]:
    if entry.current is None:
        raise ConflictError(f"{quote(entry.name)} has no current version; promote one first")
    if not isclose(total := sum(shares.values()), 100):
        raise RequestError(f"the shares of traffic add up to {total:g}; make them add up to 100")
    versions = [entry.current, *map(entry.version, shares)]
    is_split = sum(map(bool, shares.values())) > 1
    if is_split and any(version.adapter.pooling for version in versions):
        raise ConflictError(
            f"{quote(entry.name)} is an embedder, and the vectors of two versions must never share "
            f"an index; build a new index with '{entry.name}@N', and then promote that version"
        )
    if len({version.adapter.classes is None for version in versions}) > 1:
        raise ConflictError(
            "some of the versions classify and others generate, so no request would suit all; "
            "give them different names"
        )
    return {number: share for number, share in sorted(shares.items()) if share}


def _edited(
    old: Mapping[str, ValueT], edits: Mapping[str, ValueT | None], most: int, what: str
) -> dict[str, ValueT]:
    new = {name: value for name, value in {**old, **edits}.items() if value is not None}
    if len(new) > most:
        raise RequestError(f"there may be at most {most} {what}; remove some")
    return new


def _at(entry: Entry, number: int, *, is_rolled_back: bool = False) -> Entry:
    release = replace(entry.release, traffic={}, is_rolled_back=is_rolled_back)
    return replace(entry, current=entry.version(number), release=release)


def _with(entry: Entry, new: Version) -> Entry:
    return entry.with_versions(lambda old: new if old.number == new.number else old)


def _unlinked(entry: Entry, number: int) -> Entry:
    """Rollbacks pass over that version, to the one that it replaced."""
    earlier = entry.version(number).replaced
    return entry.with_versions(
        lambda old: replace(old, replaced=earlier) if old.replaced == number else old
    )


def without(entry: Entry, dropped: Iterable[Version]) -> Entry:
    for number in [version.number for version in dropped]:
        entry = _unlinked(entry, number)
        entry = replace(entry, versions=tuple(v for v in entry.versions if v.number != number))
    return entry
