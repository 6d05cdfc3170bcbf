"""What is asked of an embedder, and what it answers in Python."""

from typing import Self

from pydantic import BaseModel, Field, model_validator

from adapter_server.queries.reading import InputsQuery


class EmbedQuery(InputsQuery):
    dimensions: int | None = Field(
        default=None, gt=0, description="Keep only the first so many values of each vector."
    )

    @model_validator(mode="after")
    def _check_no_pairs(self) -> Self:
        if isinstance(self.inputs[0], tuple):
            raise ValueError("an embedder reads single texts; give a flat list, or score the pairs")
        return self


class Embedding(BaseModel):
    index: int
    embedding: list[float]
    model: str = Field(description="The version that made it, such as `search@3`.")
