"""Has `/generative_scoring` make its prompts as the other routes do: in turn, and within bounds."""

from typing import Any

from adapter_server.bridge.contract import text as patches
from adapter_server.bridge.frontend.generation.vocabulary import Vocabularies

# So many copies of a token take the memory of a new one.
_COPIES_PER_TOKEN = 4


def score_in_turn(handler: Any, vocabularies: Vocabularies) -> None:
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
