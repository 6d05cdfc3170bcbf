"""What `adapter-server compare` finds. A version keeps it, so it has no text of any example."""

from enum import StrEnum
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, FiniteFloat, StringConstraints

from adapter_commons.identity.complaints import matching

MIN_ROWS, MAX_ROWS_NAMED = 8, 10


class Scale(NamedTuple):
    title: str
    # 1 if more is better, -1 if less is, and 0 if the measure decides nothing.
    sign: int
    # Whether each row gives 0 or 1.
    is_rate: bool = True


MEASURES = {
    "failed": Scale("refused rows", -1),
    "preference_accuracy": Scale("preference accuracy", 1),
    "reward_accuracy": Scale("DPO reward accuracy", 1),
    "accuracy": Scale("accuracy", 1),
    "loss": Scale("loss", -1, is_rate=False),
    "row_loss": Scale("loss, each row alike", -1, is_rate=False),
    "ndcg_at_10": Scale("nDCG@10", 1, is_rate=False),
    "mrr": Scale("reciprocal rank", 0, is_rate=False),
    "exact_match": Scale("exact match", 1),
    "valid_json": Scale("valid JSON", 1),
    "did_not_stop": Scale("did not stop", -1),
    "length": Scale("length in tokens", 0, is_rate=False),
    "agreement": Scale("agreement", 0),
}
_Word = Annotated[str, matching("|".join(MEASURES), f"name one of {', '.join(MEASURES)}")]
_Text = Annotated[str, StringConstraints(max_length=300, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]
_Count = Annotated[int, Field(ge=0, le=2**53)]


class Verdict(StrEnum):
    WORSE = "worse"
    BETTER = "better"
    # The rows show neither.
    TIE = "tie"
    TOO_FEW_ROWS = "too_few_rows"


class Difference(BaseModel, extra="forbid", frozen=True):
    """Of one measure, on the rows that both models have answered."""

    measure: _Word
    rows: _Count
    incumbent: FiniteFloat
    value: FiniteFloat
    interval: tuple[FiniteFloat, FiniteFloat] | None = Field(
        description="Of `value` less `incumbent`. Null with too few rows."
    )
    verdict: Verdict | None = Field(description="Null if the measure decides nothing.")


class WorseRow(BaseModel, extra="forbid", frozen=True):
    line: _Count
    measure: _Word
    incumbent: FiniteFloat
    value: FiniteFloat


class Comparison(BaseModel, extra="forbid", frozen=True):
    against: _Text = Field(description="The incumbent's versions, or the base model's name.")
    data: _Text = Field(description="The name of the file of examples.")
    data_sha256: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
    rows: _Count
    made_at: _Count
    confidence: float = Field(gt=0, lt=1, description="Of each interval.")
    verdict: Verdict
    differences: tuple[Difference, ...] = Field(max_length=16)
    worst_rows: tuple[WorseRow, ...] = Field(max_length=MAX_ROWS_NAMED)
