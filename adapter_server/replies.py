"""What the admin routes, the client and `LLM` return. It imports neither torch nor vLLM."""

from typing import Literal

from pydantic import BaseModel, Field

from adapter_commons.catalog.comparisons import Comparison
from adapter_commons.catalog.plans import Rollout
from adapter_commons.catalog.records import Origin
from adapter_commons.catalog.reports import Belongings
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.classes import ProblemType
from adapter_commons.identity.encoding import PoolingMode
from adapter_commons.identity.keys import Key, KeyRole

EngineState = Literal["running", "paused", "asleep"]
# The halves of a pair.
Part = Literal["weights", "prompt"]


class VersionUse(BaseModel):
    """On this replica, since it started."""

    requests: int = 0
    errors: int = 0
    first_token_ms: float | None = Field(default=None, description="The median of recent ones.")


class Scores(BaseModel):
    count: int
    mean: float | None


class VersionFigures(BaseModel):
    """Of the requests that a split gave to a version, on all replicas."""

    requests: int
    mistakes: int = Field(description="Refused for what the caller sent.")
    failures: int = Field(description="Not answered for any other reason.")
    unfinished: int = Field(description="Given up by the caller, or cut by a pause.")
    cut_off_rate: float | None = Field(description="Of the answers, at the length limit.")
    first_token_ms: float | None = Field(description="The geometric mean.")
    per_token_ms: float | None = Field(description="The geometric mean.")
    feedback: Scores


class Period(VersionFigures):
    time: int = Field(description="Its start, in seconds since 1970.")
    version: int


class Timeline(BaseModel):
    object: Literal["list"] = "list"
    period_seconds: int
    data: list[Period]


class Feedback(BaseModel):
    id: str
    score: float
    model: str = Field(description="The versions that it counts for.")
    is_new: bool = Field(description="False if the reply had this score already.")


class VersionInfo(BaseModel):
    version: int
    kind: Kind
    digest: str
    size_bytes: int
    origin: Origin
    created_at: int
    staged: bool = Field(default=False, description="It has never been current.")
    labels: dict[str, str] = {}
    source: str | None = Field(default=None, description="Where its files came from.")
    added_by: str | None = None
    use: VersionUse = VersionUse()
    warnings: list[str] = []
    error: str | None = None
    comparison: Comparison | None = None
    figures: VersionFigures | None = Field(
        default=None, description="Since the shares were last set. Not in a listing."
    )
    feedback: Scores | None = Field(default=None, description="All of it. Not in a listing.")


class UseInfo(BaseModel):
    requests: int
    active: int
    waiting: int = Field(default=0, description="Those of `active` that wait for their turn.")
    last_used_at: int | None
    accepted_draft_share: float | None = Field(
        default=None, description="Of the tokens that speculative decoding has proposed for it."
    )


class AdapterInfo(BaseModel):
    """A watched folder that was never accepted has only a name, its use and an error."""

    name: str
    version: int | None = Field(
        default=None, description="The current one; null if all are staged."
    )
    kind: Kind | None = None
    peft_type: str | None = None
    digest: str | None = None
    size_bytes: int | None = None
    rank: int | None = None
    virtual_tokens: int | None = None
    has_chat_template: bool = False
    has_tokenizer: bool = Field(default=False, description="Or generation settings of its own.")
    vocabulary: int | None = Field(default=None, description="Its token ids, if it was resized.")
    is_scaled: bool = Field(default=False, description="DoRA, IA3, or saved biases or norms.")
    has_tower: bool = Field(default=False, description="It changes how images are encoded.")
    is_text_only: bool = Field(default=False, description="A tower that it trained is left out.")
    invocation_tokens: list[int] | None = Field(default=None, description="Of an activated LoRA.")
    label_names: list[str] | None = Field(default=None, description="Of a classifier.")
    problem_type: ProblemType | None = None
    pooling: PoolingMode | None = Field(default=None, description="Of an embedder.")
    dimensions: int | None = Field(default=None, description="Of an embedder's vectors.")
    prompt_names: list[str] | None = Field(
        default=None, description="The saved prompts of an embedder or a CrossEncoder."
    )
    made_from: str | None = Field(default=None, description="The versions in a merge or a pair.")
    residency: str | None = Field(default=None, description="device, host or disk")
    versions: list[VersionInfo] = []
    aliases: dict[str, int] = {}
    traffic: dict[int, int | float] = Field(default={}, description="Percentages, in a split.")
    keep_loaded: bool = False
    shared: bool = Field(default=False, description="Every scoped key may use it.")
    rollout: Rollout | None = Field(default=None, description="The last one, running or not.")
    waiting_for: str | None = Field(default=None, description="What that one needs to go on.")
    is_transient: bool = Field(default=False, description="Only this replica has it, as version 0.")
    etag: str | None = Field(default=None, description="For `If-Match`.")
    added_version: int | None = Field(
        default=None, description="In the reply to an add, the version that has those weights."
    )
    dropped_versions: list[int] = Field(
        default=[], description="In the reply to an add, the versions that it pushed out."
    )
    use: UseInfo
    warnings: list[str] = []
    error: str | None = None


class HeldSlot(BaseModel):
    digest: str
    versions: list[str] = Field(description="Up to three with this content, of names in use.")
    running: bool


class KindSlots(BaseModel):
    kind: Kind
    slots: int = Field(description="0 for the kinds that take none, such as prefixes.")
    held: list[HeldSlot]
    loaded: int
    max_loaded: int
    waiting: int


class SlotList(BaseModel):
    object: Literal["list"] = "list"
    base_model: str
    data: list[KindSlots]


class Removal(BaseModel):
    name: str
    deleted: Literal[True] = True
    dropped_versions: list[int] = []


class CreatedKey(Key, frozen=True):
    key: str = Field(description="The secret. It is shown only this once.")


class KeyInfo(Key, frozen=True):
    last_used_at: int | None = Field(default=None, description="Up to a minute too early.")
    old_secret_expires_at: int | None = Field(default=None, description="While one still works.")
    old_secret_used_at: int | None = None


class Rotation(BaseModel):
    name: str
    key: str = Field(description="The new secret. It is shown only this once.")
    old_secret_expires_at: int


class DraftInfo(BaseModel):
    mark: str
    digest: str
    warnings: list[str]


class NameDifference(BaseModel):
    name: str
    action: Literal["add", "change", "remove"]
    etag: str | None = Field(description="Before the change.")
    changes: list[str]


class Difference(BaseModel):
    object: Literal["list"] = "list"
    data: list[NameDifference]
    unchanged: int = Field(description="How many of the declared names match already.")
    missing: list[str] = Field(default=[], description="The marks that need a draft.")
    warnings: list[str] = Field(default=[], description="The client adds those of its drafts.")


class Purge(Belongings):
    unfinished: list[str] = Field(description="Why some bytes may be left. Purge again later.")
    silent_hosts: list[str] = Field(description="Of replicas that have lately died or stalled.")


class CallerInfo(BaseModel):
    name: str
    role: KeyRole | Literal["admin", "inference"]
    prefix: str
    base_model: str
    engine: EngineState = "running"
    needs_key: bool = Field(description="Whether generating needs a key.")
    admin_refusal: str | None = Field(default=None, description="Why the role is `inference`.")


class ReplicaInfo(BaseModel):
    id: str
    host: str | None = None
    started_at: int
    seconds_since_seen: int = 0
    has_all_changes: bool = True
    engine: EngineState
    resident: list[str] = Field(description="Recent values of `model` whose adapters are loaded.")
    transient: list[str]


class ReplicaList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ReplicaInfo] = Field(description="The one that answers comes first.")
    in_sync: bool = Field(description="Whether all have every change from before this request.")
