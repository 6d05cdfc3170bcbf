"""What the catalog holds."""

from dataclasses import dataclass
from enum import StrEnum

from adapter_commons.adapter import Adapter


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
