"""What a rollout is asked to do, and how far it has come. Clients read these too."""

from enum import StrEnum
from typing import Annotated

from pydantic import BaseModel, Field, field_validator

MAX_STEPS = 20
_WEEK = 7 * 24 * 3600
_Seconds = Annotated[float, Field(ge=0, le=_WEEK)]
_Count = Annotated[int, Field(le=10**9, strict=True)]


class Plan(BaseModel, extra="forbid", frozen=True):
    version: int = Field(gt=0, strict=True, description="The one that is to get the traffic.")
    steps: tuple[Annotated[float, Field(gt=0, le=100)], ...] = Field(
        default=(5, 25, 100),
        min_length=1,
        max_length=MAX_STEPS,
        description="Its share at each step. A step of 100 promotes it.",
    )
    hold_seconds: _Seconds = Field(default=600, description="The least time at each share.")
    max_wait_seconds: _Seconds = Field(
        default=3600, description="A step that lasts this much longer gives the traffic back."
    )
    min_requests: _Count = Field(
        default=30, ge=1, description="That each version must have served in a step."
    )
    min_feedback: _Count = Field(
        default=0, ge=0, description="Scores that each version must have got in a step."
    )
    max_latency_increase: float = Field(
        default=0.1, ge=0, le=1000, description="0.1 lets the version be a tenth slower."
    )
    allow_no_evidence: bool = Field(
        default=False, description="Go on after each hold, unless the version is shown to be worse."
    )

    @field_validator("steps")
    @classmethod
    def _check_rise(cls, steps: tuple[float, ...]) -> tuple[float, ...]:
        if list(steps) != sorted(set(steps)):
            raise ValueError("each share must be larger than the one before")
        return steps


class Stage(StrEnum):
    RUNNING = "running"
    # It has passed its last step.
    FINISHED = "finished"
    # The traffic went back: on evidence, for lack of it, or because someone asked.
    WORSE = "worse"
    TIMED_OUT = "timed_out"
    STOPPED = "stopped"
    # Another change has moved the traffic, and stands.
    OVERTAKEN = "overtaken"


class Rollout(BaseModel, frozen=True):
    id: int = Field(description="It tells this rollout from the name's earlier and later ones.")
    plan: Plan
    incumbent: int = Field(description="The version that was current when it started.")
    started_by: str
    step: int = Field(description="The index of its share in the plan's `steps`.")
    changed_at: float = Field(description="When that step began, or when the rollout ended.")
    state: Stage = Stage.RUNNING
    reason: str = Field(default="", description="Why it has ended.")

    @property
    def is_running(self) -> bool:
        return self.state is Stage.RUNNING

    @property
    def share(self) -> float:
        return self.plan.steps[self.step]

    def ended(self, state: Stage, reason: str, now: float) -> "Rollout":
        return self.model_copy(update={"state": state, "reason": reason, "changed_at": now})
