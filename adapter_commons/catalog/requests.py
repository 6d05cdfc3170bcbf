"""What a caller asks of a change, and on which conditions."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field, Json, TypeAdapter

from adapter_commons.catalog.records import Entry
from adapter_commons.errors import StaleError, quote
from adapter_commons.identity.callers import Caller
from adapter_commons.identity.complaints import matching

MAX_LABELS, MAX_ALIASES = 16, 32

_Word = Annotated[
    str,
    matching(
        r"[A-Za-z][A-Za-z0-9._-]{0,63}",
        "start with a letter, and use at most 64 ASCII letters, digits, dots, dashes or "
        "underscores",
    ),
]
_Text = Annotated[
    str,
    matching(r"[^\x00-\x1f\x7f-\x9f]{0,256}", "use one line of at most 256 characters"),
]
_Number = Annotated[int, Field(gt=0, strict=True)]
_Share = Annotated[int | float, Field(ge=0, le=100)]


def _from_form(given: object) -> object:
    return TypeAdapter(Json[object]).validate_python(given) if isinstance(given, str) else given


class Arrival(BaseModel, frozen=True):
    """What becomes of a version that is added."""

    activate: bool = Field(default=True, description="If false, the current version stays.")
    labels: Annotated[dict[_Word, _Text], BeforeValidator(_from_form)] = Field(
        default={}, max_length=MAX_LABELS, description="In a form, this is JSON."
    )
    warm: bool = Field(default=False, description="Load it before the change is made.")


AT_ONCE = Arrival()


class Update(BaseModel, extra="forbid", frozen=True):
    """What is left out stays as it is."""

    current: _Number | None = Field(default=None, description="Setting it ends a split.")
    aliases: dict[_Word, _Number | None] = Field(default={}, description="Null removes one.")
    traffic: dict[int, _Share] | None = Field(
        default=None,
        description="The percentage of each version. Null or `{}` ends a split, and 100 promotes.",
    )
    labels: dict[_Word, _Text | None] = Field(
        default={}, description="Of `name@N`, or else of the current version. Null removes one."
    )
    keep_loaded: bool | None = Field(default=None, strict=True)


@dataclass(frozen=True)
class Author:
    """Who makes a change."""

    caller: Caller
    # If there are any, the name's ETag must be among them. A `*` stands for any.
    etags: Collection[str] = ()
    only_new: bool = False

    def check_match(self, name: str, entry: Entry | None) -> None:
        if self.only_new and entry:
            raise StaleError(f"{quote(name)} exists, and nothing was done; look at it first")
        if self.etags and not (entry and {"*", entry.etag} & {*self.etags}):
            raise StaleError(
                f"{quote(name)} has changed since it was read, and nothing was done; look at it "
                "again, and send its new ETag"
            )
