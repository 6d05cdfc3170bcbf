"""What is asked of a reranker, in vLLM's and Cohere's words, and what it answers in Python."""

from typing import Annotated, Any, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, model_validator

from adapter_server.queries.reading import Pair, Reading


def _listed(given: object) -> object:
    return [given] if isinstance(given, str) else given


_SOME = Field(min_length=1, fail_fast=True)
_Texts = Annotated[list[str], _SOME, BeforeValidator(_listed)]


class PairsQuery(Reading):
    use_activation: bool = Field(default=True, description="If false, a score is the logit.")
    max_tokens_per_query: int = Field(default=0, ge=0, description="0 keeps all of them.")
    max_tokens_per_doc: int = Field(default=0, ge=0, description="0 keeps all of them.")


class ScoreQuery(PairsQuery):
    """One query goes with all documents. Several go with one document each."""

    queries: _Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: _Texts = Field(
        validation_alias=AliasChoices("documents", "text_2", "data_2", "items")
    )

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if len(self.queries) not in (1, len(self.documents)):
            raise ValueError("give one query, or one for each document")
        return self

    @property
    def inputs(self) -> list[Pair]:
        queries = self.queries * (len(self.documents) // len(self.queries))
        return list(zip(queries, self.documents, strict=True))


class RerankQuery(PairsQuery):
    query: str
    documents: Annotated[list[str | dict[str, Any]], _SOME, BeforeValidator(_listed)] = Field(
        description="Texts, or objects with a `text`."
    )
    rank_fields: list[str] = Field(
        default=["text"], min_length=1, max_length=1, description="The key of an object's text."
    )
    top_n: int = Field(default=0, ge=0, description="0 returns all documents.")
    return_documents: bool = True

    @model_validator(mode="after")
    def _check_texts(self) -> Self:
        if not all(isinstance(text, str) for _, text in self.inputs):
            raise ValueError("a document is an object without a text; name its key in rank_fields")
        return self

    @property
    def inputs(self) -> list[Any]:
        key = self.rank_fields[0]
        return [(self.query, d if isinstance(d, str) else d.get(key)) for d in self.documents]


class Score(BaseModel):
    index: int
    score: float
    model: str = Field(description="The version that gave it, such as `rank@3`.")
