"""What the routes that score prompts need beside vLLM's code."""

from typing import Any

from fastapi import FastAPI
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.exceptions import VLLMValidationError
from vllm.logprobs import Logprob

from adapter_server.bridge.contract import text as patches
from adapter_server.bridge.frontend.generation.score_from import SCORE_FROM, asking_for
from adapter_server.bridge.frontend.generation.token_texts import texts_at
from adapter_server.bridge.frontend.generation.vocabulary import Vocabularies

# So many copies of a token take the memory of a new one.
_COPIES_PER_TOKEN = 4
_BODIES = {
    CompletionRequest: (patches.COMPLETION_PARAMS, patches.COMPLETION_BEAMS),
    ChatCompletionRequest: (patches.CHAT_PARAMS, patches.CHAT_BEAMS),
}
_FIELD = {
    "anyOf": [{"type": "integer", "minimum": 0}, {"type": "null"}],
    "description": "Prompt logprobs start at this token. Earlier ones may come from the cache.",
}


def take_score_from(app: FastAPI) -> None:
    """Gives completions and chats that field, which vLLM keeps among a body's unknown ones."""

    def to_params(convert: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        return asking_for(convert(request, *args, **kwargs), getattr(request, SCORE_FROM, None))

    def to_beams(convert: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(request, SCORE_FROM, None) is not None:
            raise VLLMValidationError(f"beam search scores no prompt; leave out {SCORE_FROM}")
        return convert(request, *args, **kwargs)

    def describe(plain: Any = app.openapi) -> Any:
        schema = plain()
        for body in _BODIES:
            schema["components"]["schemas"][body.__name__]["properties"][SCORE_FROM] = _FIELD
        return schema

    for body, (sampling, beams) in _BODIES.items():
        sampling.around(body)(to_params)
        beams.around(body)(to_beams)
    patches.ECHOED_TOKENS.around(OpenAIServingCompletion)(_with_texts_of_unscored)
    vars(app)["openapi"] = describe


def _with_texts_of_unscored(
    create: Any, handler: Any, *, token_ids: Any, top_logprobs: Any, tokenizer: Any, **options: Any
) -> Any:
    entries = list(top_logprobs)
    unscored = [at for at, entry in enumerate(entries) if at and entry is None]
    if tokenizer is None:
        unscored = []
    for at in unscored:
        (text,) = texts_at(tokenizer, token_ids, at, [token_ids[at]])
        entries[at] = {token_ids[at]: Logprob(0, decoded_token=text)}
    made = create(
        handler, token_ids=token_ids, top_logprobs=entries, tokenizer=tokenizer, **options
    )
    for at in unscored:
        made.token_logprobs[at] = made.top_logprobs[at] = None
    return made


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
