"""What the catalog holds of adapters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

from adapter_commons.catalog.comparisons import Comparison
from adapter_commons.catalog.plans import Rollout
from adapter_commons.errors import ConflictError, NotFoundError, RequestError, quote
from adapter_commons.identity.adapter import Adapter

# In place of `Version.replaced`, until that version has been current.
STAGED = -1
# The number of a transient load, which no catalog holds.
TRANSIENT = 0
# One object for all versions, since a catalog may have a million.
NO_LABELS: Mapping[str, str] = {}


class Origin(StrEnum):
    API = "api"
    FLAG = "flag"
    WATCH = "watch"


@dataclass(frozen=True, slots=True)
class Version:
    name: str
    number: int
    adapter: Adapter
    origin: Origin
    created_at: int
    # The version that a rollback from this one leads to: the one that was current before it. It
    # is 0 if there is none.
    replaced: int = 0
    labels: Mapping[str, str] = field(default_factory=lambda: NO_LABELS, hash=False)
    # Where its files came from, and who added it. Versions from before revision 007 have neither.
    source: str | None = None
    added_by: str | None = None
    # The last one in which it was not the incumbent.
    comparison: Comparison | None = field(default=None, hash=False)
    # Of the source that last gave these weights, if that is known. See `sources/marks.py`.
    mark: str | None = None
    # Whether it was made from a shared name, whose weights no scoped key may read.
    is_sealed: bool = False

    def __str__(self) -> str:
        return f"{self.name}@{self.number}"

    @property
    def is_staged(self) -> bool:
        return self.replaced == STAGED


@dataclass(frozen=True, slots=True)
class Release:
    """How a name's versions are offered, beside the current one."""

    aliases: Mapping[str, int] = field(default_factory=dict, hash=False)
    # The percentage of each version, while a split answers the bare name.
    traffic: Mapping[int, int | float] = field(default_factory=dict, hash=False)
    keep_loaded: bool = False
    # Whether a rollback has led here, and nothing has been released since.
    is_rolled_back: bool = False
    # While there is `traffic`: the edition that set those shares, under which their figures count.
    split: int = field(default=0, compare=False)
    # The last one, running or not.
    rollout: Rollout | None = None
    # Whether every scoped key may use the name, and none may change it.
    shared: bool = False

    @property
    def running_rollout(self) -> Rollout | None:
        return self.rollout if self.rollout and self.rollout.is_running else None


NO_RELEASE = Release()


@dataclass(frozen=True, slots=True)
class Entry:
    """A name and its kept versions, oldest first."""

    # None while all its versions are staged.
    current: Version | None
    versions: tuple[Version, ...]
    # A flag or a watched folder owns a name, and hides it when it goes, only until the API changes
    # that name.
    owner: Origin
    release: Release = NO_RELEASE
    # It grows with each event of the name, also across a removal.
    edition: int = field(default=0, compare=False)
    # Only in the entry that an add returns: the versions that it pushed out.
    dropped: tuple[Version, ...] = field(default=(), compare=False)

    @property
    def name(self) -> str:
        return self.versions[0].name

    @property
    def shown(self) -> Version:
        """The version that stands for the name in a listing."""
        return self.current or self.versions[-1]

    @property
    def is_transient(self) -> bool:
        return self.shown.number == TRANSIENT

    @property
    def etag(self) -> str:
        return f'"{self.edition}"'

    @property
    def in_service(self) -> set[int]:
        """The versions that are current, aliased or in a split."""
        current = [self.current.number] if self.current else []
        return {*current, *self.release.aliases.values(), *self.release.traffic}

    @property
    def digests(self) -> list[str]:
        """Of the stored adapters that it needs, once for each use."""
        return [part.digest for version in self.versions for part in version.adapter.stored]

    @property
    def size_bytes(self) -> int:
        return sum(version.adapter.size_bytes for version in self.versions)

    def version(self, pin: str | int) -> Version:
        """By its number, or by an alias."""
        number = str(self.release.aliases.get(str(pin), pin))
        for version in self.versions:
            if str(version.number) == number:
                return version
        raise NotFoundError(
            f"{quote(self.name)} has no version {quote(str(pin))}; name one of "
            f"{[*self._kept, *self.release.aliases]}"
        )

    def with_versions(self, change: Callable[[Version], Version]) -> "Entry":
        """`change` keeps each version's number."""
        versions = {version.number: change(version) for version in self.versions}
        current = self.current and versions[self.current.number]
        return replace(self, current=current, versions=tuple(versions.values()))

    def check_is_stored(self) -> None:
        if self.is_transient:
            raise ConflictError(
                f"{quote(self.name)} is a transient load on this replica; unload it first, or add "
                "its folder under another name"
            )

    def require_current(self) -> Version:
        if self.current is None:
            raise NotFoundError(
                f"{quote(self.name)} has only staged versions; name one, such as "
                f"{quote(str(self.shown))}, or promote one"
            )
        return self.current

    def rollback_target(self, number: int | None) -> Version:
        """Version `number`, or else the one that was live before the split or the current one."""
        if number is not None:
            return self.version(number)
        current = self.require_current()
        if target := current if self.release.traffic else self.before(current):
            return target
        raise RequestError(
            f"{quote(self.name)} has no version before {current.number} that was current and is "
            f"still kept; name one of {self._kept}, or add the weights again"
        )

    def before(self, version: Version) -> Version | None:
        """The kept version that it replaced."""
        return next((other for other in self.versions if other.number == version.replaced), None)

    @property
    def _kept(self) -> list[int]:
        return [version.number for version in self.versions]


@dataclass(frozen=True, slots=True)
class History:
    """All that the catalog knows of a name, which may have been removed."""

    entry: Entry | None
    last_version: int
    fingerprint: str | None
    # In place of `entry`, after an unload, or while the name's flag or watched subfolder is gone.
    hidden: Entry | None = None
    edition: int = 0

    @property
    def kept(self) -> Entry | None:
        return self.entry or self.hidden
