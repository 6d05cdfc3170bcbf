"""Runs a classifier as a request for one token, whose logprobs carry its logits."""

import uuid
from dataclasses import dataclass
from typing import Any

from vllm.sampling_params import RequestOutputKind, SamplingParams

from adapter_commons.errors import RequestError, UnavailableError, quote
from adapter_commons.identity.classes import Classes
from adapter_server.bridge.frontend.generation.pool import work_through
from adapter_server.bridge.frontend.generation.request import EngineInput
from adapter_server.bridge.frontend.generation.ticket import Ticket
from adapter_server.bridge.frontend.offline import prompts as rendering
from adapter_server.bridge.frontend.startup.engine import Running
from adapter_server.bridge.frontend.text.bounds import most_characters, truncating
from adapter_server.classification import Classification, ClassifyQuery
from adapter_server.serving.lease import Lease
from lora_bridge.classifier.holder import logits_in


@dataclass(frozen=True)
class Classifier:
    running: Running
    lease: Lease

    @property
    def _classes(self) -> Classes:
        if not (classes := self.lease.selection.classes):
            what = quote(str(self.lease)) if self.lease.versions else "the base model"
            raise RequestError(
                f"{what} is no classifier; name an adapter that was trained with "
                "task_type='SEQ_CLS'"
            )
        return classes

    async def classify(self, query: ClassifyQuery) -> tuple[list[Classification], int]:
        """Also returns how many tokens it has read."""
        classes, most = self._classes, self.running.limits.max_request_sequences
        if len(query.prompts) > most:
            raise RequestError(
                f"it has over {most} inputs; split the request, or raise --max-request-sequences"
            )
        prompts = await self._tokenize(query)
        await self.lease.reserve()
        count, ticket = len(classes.label_names), Ticket(str(self.lease), self.lease)
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=count + 1, detokenize=False)
        params.output_kind = RequestOutputKind.FINAL_ONLY

        async def logits_of(ids: list[int]) -> list[float]:
            prompt = {"type": "token", "prompt_token_ids": ids, "cache_salt": query.cache_salt}
            return logits_in(await self._logprobs(prompt, params, ticket, query.priority), count)

        # Twice the engine's batch keeps it full.
        at_once = 2 * self.running.client.batch_size
        activates = query.use_activation is not False
        found = [
            Classification.of(index, logits, classes, activates=activates)
            for index, logits in enumerate(await work_through(prompts, logits_of, at_once))
        ]
        return found, sum(map(len, prompts))

    async def _logprobs(
        self, prompt: EngineInput, params: SamplingParams, ticket: Ticket, priority: int
    ) -> dict[int, float]:
        outputs = self.running.client.generate(
            prompt,
            params,
            f"classify-{uuid.uuid4().hex}",
            lora_request=ticket,
            classifies=True,
            priority=priority,
        )
        (choice,) = [output async for output in outputs][-1].outputs
        if not choice.logprobs:
            raise UnavailableError("the engine could not run an input; see its log for the cause")
        return {column: score.logprob for column, score in choice.logprobs[0].items()}

    async def _tokenize(self, query: ClassifyQuery) -> list[list[int]]:
        prompts, adds = query.prompts, query.add_special_tokens
        if query.messages:
            prompts = [await self._as_text(query, chat) for chat in prompts]
        # One position is for the token that carries the logits.
        room = self.running.base.max_model_len - self.lease.selection.virtual_tokens - 1
        # More than fit is no reason to cut more: that would score another token.
        kept = min(query.truncate_prompt_tokens or 0, room + 1)
        kept, is_left = room if kept < 0 else kept, query.truncation_side == "left"
        vocabularies = self.running.client.vocabularies
        tokenizer = vocabularies.of(self.lease).renderer.tokenizer

        def ids_of(prompt: str | list[int]) -> list[int]:
            if isinstance(prompt, list):
                return (prompt[-kept:] if is_left else prompt[:kept]) if kept else prompt
            if tokenizer is None:
                raise RequestError("this server has no tokenizer; send token ids")
            most = most_characters(tokenizer, room + 1)
            if len(prompt) > most and not kept:
                return []
            text = prompt[-most:] if is_left else prompt[:most]
            special = not query.messages if adds is None else adds
            ids: list[int] = tokenizer.encode(text, add_special_tokens=special)
            if not 0 < kept < len(ids):
                return ids
            return _cut(
                ids, tokenizer.encode(text, add_special_tokens=False), kept, is_left=is_left
            )

        with truncating(bool(kept)):
            tokenized = await vocabularies.threads.run(lambda all: [*map(ids_of, all)], prompts)
        for index, ids in enumerate(tokenized):
            if not 0 < len(ids) <= room:
                raise RequestError(
                    f"input {index} is empty or over {room} tokens; send 1 to {room}, or set "
                    "truncate_prompt_tokens to -1"
                )
        return [_without_padding(ids, self._classes.pad_token_id) for ids in tokenized]

    async def _as_text(self, query: ClassifyQuery, chat: list[Any]) -> str | list[int]:
        variables = {"add_generation_prompt": query.add_generation_prompt, "tools": None}
        variables["continue_final_message"] = query.continue_final_message
        style = self.running.chat_style.with_variables(
            variables | (query.chat_template_kwargs or {})
        )
        messages = [message.model_dump() for message in chat]
        return await rendering.chat_text(self.running, style, messages, self.lease)


def _cut(ids: list[int], text: list[int], kept: int, *, is_left: bool) -> list[int]:
    """As a tokenizer truncates: the tokens that it has put around those of the `text` stay."""
    starts = range(len(ids) - len(text) + 1)
    start = next((at for at in starts if ids[at : at + len(text)] == text), 0)
    surplus = min(len(ids) - kept, len(text))
    first = start if is_left else start + len(text) - surplus
    return ids[:first] + ids[first + surplus :]


def _without_padding(ids: list[int], pad: int | None) -> list[int]:
    """Transformers scores the last token that is no padding, or else the first."""
    last = next((at for at in reversed(range(len(ids))) if ids[at] != pad), 0)
    return ids[: last + 1]
