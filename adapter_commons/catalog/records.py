"""What the catalog holds."""

from dataclasses import dataclass
from enum import StrEnum

from adapter_commons.adapter import Adapter
from adapter_commons.errors import NotFoundError, RequestError, quote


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

    def __str__(self) -> str:
        return f"{self.name}@{self.number}"


@dataclass(frozen=True, slots=True)
class Entry:
    """A name and its kept versions, oldest first."""

    current: Version
    versions: tuple[Version, ...]
    # A flag or a watched folder owns a name, and takes it along when it goes, only until the API
    # changes that name.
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
        """Version `number`, or else the newest one before the current."""
        if number is not None:
            return self.version(str(number))
        if earlier := self.versions[: self.versions.index(self.current)]:
            return earlier[-1]
        raise RequestError(
            f"{quote(self.current.name)} has no version before {self.current.number}; name one of "
            f"{self._kept}, or add the weights again"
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
