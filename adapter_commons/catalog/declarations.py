"""The rule of `apply`: the entry that a name has once it matches its declaration."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from adapter_commons.catalog import releases
from adapter_commons.catalog.drafts import Draft
from adapter_commons.catalog.records import STAGED, Entry, History, Origin, Version
from adapter_commons.catalog.requests import Declaration, DeclaredVersion, Update
from adapter_commons.errors import ConflictError, NotFoundError, RequestError, quote
from adapter_commons.identity.callers import Caller


@dataclass(frozen=True)
class Terms:
    """What all names of one `apply` share."""

    caller: Caller
    prune: bool
    keep_versions: int
    # Those of `Starts.first`.
    first_weights: str
    now: int
    # False for a version whose files must be given again, as after damage.
    is_sound: Callable[[Version], bool]


def has_version_from(history: History, mark: str, terms: Terms) -> bool:
    """If not, `declared` needs a draft with that mark."""
    versions = history.kept.versions if history.kept else ()
    return any(version.mark == mark and terms.is_sound(version) for version in versions)


def declared(
    name: str, history: History, wanted: Declaration, drafts: Mapping[str, Draft], terms: Terms
) -> History:
    """A kept version with the declared weights is used again, and a hidden name comes back."""
    before = history.kept or Entry(None, (), Origin.API)
    if before.current and not wanted.current:
        raise ConflictError(
            f"{quote(name)} has the current version {before.current.number}, and the file gives "
            "only candidates; give the name a `source` or a `version`"
        )
    entry, last, chosen = before, history.last_version, dict[int, DeclaredVersion]()
    for each in wanted.versions:
        if each.mark and not has_version_from(history, each.mark, terms):
            entry = _with_draft(entry, name, last + 1, each.mark, drafts[each.mark], terms)
            last = max(last, entry.versions[-1].number)
        version = _meant(entry, name, each, chosen, terms, is_current=each is wanted.current)
        chosen[version.number] = each
    if wanted.current and (number := next(iter(chosen))) != getattr(entry.current, "number", 0):
        entry = releases.promoted(entry, number)
    entry = _trimmed(_released(entry, wanted, chosen, terms.caller), before, chosen, terms)
    if _unmarked(entry) != _unmarked(before) or history.hidden:
        entry = replace(entry, owner=Origin.API)
    return History(entry, last, history.fingerprint, None, history.edition)


def _with_draft(
    entry: Entry, name: str, number: int, mark: str, draft: Draft, terms: Terms
) -> Entry:
    """The versions that have the draft's weights get its mark. If none has them, one is staged."""

    def is_same(version: Version) -> bool:
        return releases.stands_for(version.adapter, draft.adapter, terms.first_weights)

    def marked(version: Version) -> Version:
        own = None if version.mark == mark else version.mark
        return replace(version, mark=mark if is_same(version) else own)

    entry = entry.with_versions(marked)
    if any(map(is_same, entry.versions)):
        return entry
    new = Version(name, number, draft.adapter, Origin.API, terms.now, STAGED, mark=mark)
    new = replace(new, source=draft.source, added_by=terms.caller.name)
    return replace(entry, versions=(*entry.versions, new))


def _meant(
    entry: Entry,
    name: str,
    wanted: DeclaredVersion,
    taken: Mapping[int, object],
    terms: Terms,
    *,
    is_current: bool,
) -> Version:
    if wanted.mark:
        found = [version for version in entry.versions if version.mark == wanted.mark]
    else:
        found = [version for version in entry.versions if version.number == wanted.version]
        if not (found and found[0].adapter.digest.startswith(wanted.digest or "")):
            with_digest = " with that digest" if found else ""
            raise NotFoundError(
                f"{quote(name)} has no version {wanted.version}{with_digest} on this server; give "
                "a `source` in place of `version` and `digest`"
            )
    if not (free := [version for version in found if version.number not in taken]):
        raise RequestError(f"two entries of {quote(name)} have the same weights; leave one out")

    def worth(version: Version) -> tuple[bool, bool, bool, int]:
        stays = (version is entry.current) == is_current
        return terms.is_sound(version), stays, version.number in entry.in_service, version.number

    return max(free, key=worth)


def _released(
    entry: Entry, wanted: Declaration, chosen: Mapping[int, DeclaredVersion], caller: Caller
) -> Entry:
    """What a declaration leaves out is unset, apart from what is not the caller's to set."""
    entry = entry.with_versions(
        lambda v: replace(v, labels=chosen[v.number].labels) if v.number in chosen else v
    )
    release, switches = entry.release, dict[str, Any]()
    for switch in ("keep_loaded", "shared"):
        given, present = getattr(wanted, switch), getattr(release, switch)
        switches[switch] = present if caller.key and given is None else bool(given)
        if switches[switch] != present:
            caller.check_may_set(switch)
    aliases = {alias: number for number, each in chosen.items() for alias in each.aliases}
    entry = replace(entry, release=replace(release, aliases=aliases, **switches))
    shares = {number: each.traffic for number, each in chosen.items() if each.traffic}
    if shares and entry.current and (rest := round(100 - sum(shares.values()), 10)) > 0:
        shares[entry.current.number] = rest
    # A rollout moves the traffic by itself, so only a declared split overrules it.
    if (not shares and release.running_rollout) or _rounded(shares) == _rounded(release.traffic):
        return entry
    return releases.updated(entry, Update(traffic=shares))


def _trimmed(entry: Entry, before: Entry, chosen: Mapping[int, object], terms: Terms) -> Entry:
    """Without what `--keep-versions` pushes out, and the candidates that are pruned."""
    spared, keep = {*chosen, *entry.in_service}, terms.keep_versions
    others = [version for version in entry.versions if version.number not in spared]
    dropped = [version for version in others if version.is_staged and terms.prune]
    if entry.current and entry.current.number not in _numbers(before, staged=False):
        way_back = entry.before(entry.current)
        former = [version for version in others if not version.is_staged]
        dropped += sorted(former, key=lambda v: (v is way_back, v.number), reverse=True)[keep - 1 :]
    entry = releases.without(entry, dropped)
    waiting = _numbers(entry, staged=True) - {*entry.release.aliases.values()}
    if len(waiting) > keep and waiting - _numbers(before, staged=True):
        raise ConflictError(
            f"{quote(entry.name)} would have {len(waiting)} staged versions, and --keep-versions "
            f"allows {keep}; declare fewer candidates, or retire the others with --prune"
        )
    return entry


def _numbers(entry: Entry, *, staged: bool) -> set[int]:
    return {version.number for version in entry.versions if version.is_staged == staged}


def _rounded(shares: Mapping[int, float]) -> dict[int, float]:
    return {number: round(share, 6) for number, share in shares.items()}


def _unmarked(entry: Entry) -> Entry:
    return entry.with_versions(lambda version: replace(version, mark=None))
