"""What the routes that score prompts need beside vLLM's code."""

from typing import Any

from fastapi import FastAPI
from vllm.entrypoints.openai.completion.protocol import CompletionRequest

from adapter_server.bridge.contract import text as patches
from adapter_server.bridge.frontend.generation.score_from import SCORE_FROM, asking_for
from adapter_server.bridge.frontend.generation.vocabulary import Vocabularies

# So many copies of a token take the memory of a new one.
_COPIES_PER_TOKEN = 4
_FIELD = {
    "anyOf": [{"type": "integer", "minimum": 0}, {"type": "null"}],
    "description": "Prompt logprobs start at this token. Earlier ones may come from the cache.",
}


def take_score_from(app: FastAPI) -> None:
    """Gives `/v1/completions` that field, which vLLM keeps among a body's unknown ones."""

    @patches.COMPLETION_PARAMS.around(CompletionRequest)
    def to_params(convert: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        return asking_for(convert(request, *args, **kwargs), getattr(request, SCORE_FROM, None))

    def describe(plain: Any = app.openapi) -> Any:
        schema = plain()
        schema["components"]["schemas"]["CompletionRequest"]["properties"][SCORE_FROM] = _FIELD
        return schema

    vars(app)["openapi"] = describe


def score_in_turn(handler: Any, vocabularies: Vocabularies) -> None:
    """Has `/generative_scoring` make its prompts as other routes do: in turn, and within bounds."""

    @patches.SCORING_PROMPTS.around(handler)
    async def build_prompts(build: Any, request: Any, tokenizer: Any, max_model_len: int) -> Any:
        def with_ids(request: Any) -> Any:
            def ids_of(given: str | list[int], special: bool) -> list[int]:
                if not isinstance(given, str):
                    return given[:max_model_len]
                return list(tokenizer.encode(given, add_special_tokens=special)[:max_model_len])

            query = ids_of(request.query, request.add_special_tokens)
            # Each item's prompt has a copy of the query.
            vocabularies.bounds.spend(len(query) * len(request.items) // _COPIES_PER_TOKEN)
            items = [ids_of(item, False) for item in request.items]
            return request.model_copy(update={"query": query, "items": items})

        given = await vocabularies.threads.run(with_ids, request)
        return await build(given, tokenizer, max_model_len)
