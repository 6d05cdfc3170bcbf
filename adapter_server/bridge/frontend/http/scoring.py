"""Has `/generative_scoring` make its prompts as the other routes do: in turn, and within bounds."""

from typing import Any

from adapter_server.bridge.contract import text as patches
from adapter_server.bridge.frontend.generation.vocabulary import Vocabularies

# What the objects around one prompt take, in the memory of tokens.
_ITEM_TOKENS = 32


def score_in_turn(handler: Any, vocabularies: Vocabularies) -> None:
    @patches.SCORING_PROMPTS.around(handler)
    async def build_prompts(build: Any, request: Any, tokenizer: Any, max_model_len: int) -> Any:
        def with_ids(request: Any) -> Any:
            def ids_of(given: str | list[int], special: bool) -> list[int]:
                is_text = isinstance(given, str)
                ids = tokenizer.encode(given, add_special_tokens=special) if is_text else given
                return list(ids[:max_model_len])

            query = ids_of(request.query, request.add_special_tokens)
            # Each item's prompt has a copy of the query.
            vocabularies.bounds.spend((len(query) + _ITEM_TOKENS) * len(request.items))
            items = [ids_of(item, False) for item in request.items]
            return request.model_copy(update={"query": query, "items": items})

        given = await vocabularies.threads.run(with_ids, request)
        return await build(given, tokenizer, max_model_len)
