"""What is asked of a classifier, and what it answers."""

from collections.abc import Sequence

import torch
from pydantic import BaseModel, Field

from adapter_commons.identity.classes import Classes, ProblemType
from adapter_server.queries.reading import InputsQuery


class ClassifyQuery(InputsQuery):
    use_activation: bool = Field(default=True, description="If false, `probs` are logits.")


class Classification(BaseModel):
    index: int
    label: str = Field(description="The one with the highest logit.")
    probs: list[float]
    num_classes: int
    logits: list[float]

    @classmethod
    def of(
        cls, index: int, logits: Sequence[float], classes: Classes, *, activates: bool
    ) -> "Classification":
        """A single logit of no stated type goes through a sigmoid, as in vLLM and Transformers."""
        values = probs = torch.tensor(logits, dtype=torch.float64)
        if activates and classes.problem_type is not ProblemType.REGRESSION:
            is_each = classes.problem_type is ProblemType.MULTI_LABEL or len(logits) == 1
            probs = values.sigmoid() if is_each else values.softmax(0)
        return cls(
            index=index,
            label=classes.label_names[int(values.argmax())],
            probs=probs.tolist(),
            num_classes=len(logits),
            logits=list(logits),
        )
