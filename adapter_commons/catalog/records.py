"""What the catalog holds."""

from dataclasses import dataclass
from enum import StrEnum

from adapter_commons.errors import NotFoundError, RequestError, quote
from adapter_commons.identity.adapter import Adapter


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
    # The earlier version that a rollback from this one leads to: the one that was current before
    # it. It is 0 if there is none, and None if an older release did not record it.
    replaced: int | None = None

    def __str__(self) -> str:
        return f"{self.name}@{self.number}"


@dataclass(frozen=True, slots=True)
class Entry:
    """A name and its kept versions, oldest first."""

    current: Version
    versions: tuple[Version, ...]
    # A flag or a watched folder owns a name, and hides it when it goes, only until the API changes
    # that name.
    owner: Origin

    @property
    def digests(self) -> list[str]:
        """Of the stored adapters that it needs, once for each use."""
        return [part.digest for version in self.versions for part in version.adapter.stored]

    def version(self, number: str) -> Version:
        for version in self.versions:
            if str(version.number) == number:
                return version
        raise NotFoundError(
            f"{quote(self.current.name)} has no version {quote(number)}; name one of {self._kept}"
        )

    def rollback_target(self, number: int | None) -> Version:
        """Version `number`, or else the one that the current version replaced."""
        if number is not None:
            return self.version(str(number))
        for version in reversed(self.versions[: self.versions.index(self.current)]):
            if self.current.replaced in (None, version.number):
                return version
        raise RequestError(
            f"{quote(self.current.name)} has no version before {self.current.number} that was "
            f"current and is still kept; name one of {self._kept}, or add the weights again"
        )

    @property
    def _kept(self) -> list[int]:
        return [version.number for version in self.versions]


@dataclass(frozen=True, slots=True)
class History:
    """All that the catalog knows of a name, which may have been removed."""

    entry: Entry | None
    last_version: int
    fingerprint: str | None
    # In place of `entry`, while the name's flag or watched subfolder is gone.
    hidden: Entry | None = None

    @property
    def kept(self) -> Entry | None:
        return self.entry or self.hidden
