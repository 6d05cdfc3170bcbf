"""What a caller asks of a change, and on which conditions."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    Json,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from adapter_commons.catalog.records import Entry
from adapter_commons.errors import StaleError, first_complaint, quote
from adapter_commons.identity.callers import Caller
from adapter_commons.identity.complaints import complaint, matching

MAX_LABELS, MAX_ALIASES = 16, 32
# The names in one `apply`, and the candidates of each.
MAX_DECLARED, MAX_CANDIDATES = 10_000, 64
# The sources whose marks one request may ask for.
MAX_MARKS = 50
_MAX_DECLARATION_LENGTH = 2**17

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
    matching(
        r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{0,256}", "use one line of at most 256 characters"
    ),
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
    shared: bool | None = Field(default=None, strict=True, description="With every scoped key.")

    @property
    def switches(self) -> dict[str, Any]:
        return self.model_dump(include={"keep_loaded", "shared"}, exclude_none=True)


class DeclaredVersion(BaseModel, extra="forbid", frozen=True):
    """It is known by its source's `mark`, or else by its number."""

    mark: Annotated[str, matching(r"[0-9a-f]{64}", "give a draft's mark")] | None = None
    source: str | None = Field(default=None, max_length=4096, description="To show in a dry run.")
    version: _Number | None = None
    digest: Annotated[str, matching(r"[0-9a-f]{8,64}", "give at least 8 of its digits")] | None = (
        Field(default=None, description="The start of the digest that `version` must have.")
    )
    labels: dict[_Word, _Text] = Field(default={}, max_length=MAX_LABELS)
    aliases: list[_Word] = Field(default=[], max_length=MAX_ALIASES)
    traffic: _Share = Field(default=0, description="A candidate's percentage.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.mark) == bool(self.version) or (self.mark and self.digest):
            raise complaint("", "give either a source, or a `version` with any `digest`")
        return self


class Declaration(BaseModel, extra="forbid", frozen=True):
    """All that a name is to have. The current version gets the traffic that is left over."""

    current: DeclaredVersion | None = None
    candidates: list[DeclaredVersion] = Field(default=[], max_length=MAX_CANDIDATES)
    keep_loaded: bool | None = None
    shared: bool | None = None

    @property
    def versions(self) -> list[DeclaredVersion]:
        return [self.current, *self.candidates] if self.current else self.candidates

    @model_validator(mode="after")
    def _check(self) -> Self:
        aliases = [alias for each in self.versions for alias in each.aliases]
        total = sum(each.traffic for each in self.candidates)
        for is_wrong, words in (
            (not self.versions, "it has no weights; give it a `source`"),
            (len(set(aliases)) < len(aliases), "an alias is given twice; give it to one version"),
            (len(aliases) > MAX_ALIASES, f"there may be at most {MAX_ALIASES} aliases"),
            (
                self.current and self.current.traffic,
                "the current version gets the traffic that is left; give `traffic` to candidates",
            ),
            (total and not self.current, "a split needs a current version; give it a `source`"),
            (round(total, 6) > 100, "its candidates' traffic adds up to over 100; give them less"),
            (
                any(each.traffic == 100 for each in self.candidates),
                "a candidate has all the traffic; make its source the name's own instead",
            ),
        ):
            if is_wrong:
                raise complaint("", words)
        return self


class DeclaredState(BaseModel, extra="forbid", frozen=True):
    adapters: dict[str, Declaration] = Field(max_length=MAX_DECLARED)
    prune: bool = Field(default=False, description="Remove other names, and other candidates.")
    prefix: str = Field(default="", description="Of all its names. Default: the key's.")
    dry_run: bool = False
    seen: dict[str, str | None] | None = Field(
        default=None, description="The `etag` of each name in a dry run. No other name may differ."
    )

    @model_validator(mode="before")
    @classmethod
    def _one_by_one(cls, given: Any) -> Any:
        """Pydantic would keep the GIL for the whole body, and describe every fault in it."""
        if not (isinstance(given, dict) and isinstance(given.get("adapters"), dict)):
            raise complaint("adapters", "`adapters` must be an object")
        for key in given.keys() - cls.model_fields.keys():
            raise complaint("", f"{quote(key)} is no field")
        seen = given.get("seen")
        if isinstance(seen, dict) and not all(isinstance(tag, str | None) for tag in seen.values()):
            raise complaint("seen", "`seen` takes ETags")
        checked = {}
        for name, fields in islice(given["adapters"].items(), MAX_DECLARED + 1):
            if len(str(fields)) > _MAX_DECLARATION_LENGTH:
                raise complaint("adapters", f"{quote(name)} has too many labels and candidates")
            try:
                checked[name] = Declaration.model_validate(fields)
            except ValidationError as error:
                raise complaint("adapters", f"{quote(name)}: {first_complaint(error)}") from None
        return given | {"adapters": checked}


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
