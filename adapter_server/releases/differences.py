"""Says in words how two states of a name differ."""

from collections.abc import Iterator, Mapping

from adapter_commons.catalog.records import Entry, History, Origin
from adapter_commons.errors import quote

_NOTHING = Entry(None, (), Origin.API)


def difference(before: History, after: History, sources: Mapping[str | None, str]) -> list[str]:
    """Empty if no request and no listing could tell them apart.

    `sources` are by their marks, as the caller has written them.
    """
    old, new = before.kept or _NOTHING, after.kept or _NOTHING
    lines = ["serve the hidden name again"] if before.hidden and after.entry else []
    return [
        *lines,
        *_of_versions(old, new, sources),
        *(_of_release(old, new) if after.kept else ()),
    ]


def _of_versions(old: Entry, new: Entry, sources: Mapping[str | None, str]) -> Iterator[str]:
    olds, news = ({version.number: version for version in each.versions} for each in (old, new))
    for number in sorted(olds.keys() | news.keys()):
        if number not in news:
            yield f"delete version {number}"
            continue
        if number not in olds:
            verb = "stage" if news[number].is_staged else "add"
            source = sources.get(news[number].mark)
            yield f"{verb} version {number}{f' from {quote(source)}' if source else ''}"
        labels = olds[number].labels if number in olds else {}
        yield from _changed(f"labels of version {number}", labels, news[number].labels)


def _of_release(old: Entry, new: Entry) -> Iterator[str]:
    was, now = old.release, new.release
    yield from _changed("current", *(each.current and each.current.number for each in (old, new)))
    yield from _changed("aliases", was.aliases, now.aliases)
    yield from _changed("traffic", was.traffic, now.traffic)
    yield from _changed("keep_loaded", was.keep_loaded, now.keep_loaded)
    yield from _changed("shared", was.shared, now.shared)
    has_moved = was.traffic != now.traffic or (
        old.versions and old.shown.number != new.shown.number
    )
    if was.running_rollout and has_moved:
        yield f"end the rollout of version {was.running_rollout.plan.version}"


def _changed(what: str, old: object, new: object) -> Iterator[str]:
    if old != new:
        yield f"{what}: {_shown(old)} -> {_shown(new)}"


def _shown(value: object) -> str:
    if isinstance(value, Mapping):
        return " ".join(f"{key}={each!r}" for key, each in sorted(value.items())) or "none"
    return str(value).lower()
