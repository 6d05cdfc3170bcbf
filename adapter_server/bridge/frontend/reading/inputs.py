"""Gives a query's inputs the tokens that Transformers or sentence-transformers would."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

from adapter_commons.errors import RequestError, quote, quote_some
from adapter_commons.identity.encoding import Framing
from adapter_commons.sandbox.queues import in_turn
from adapter_commons.templates import inputs as chats
from adapter_commons.templates.template_sandbox import FULL, render_each
from adapter_server.bridge.frontend.generation.templates import naming
from adapter_server.bridge.frontend.offline import prompts as rendering
from adapter_server.bridge.frontend.reading import cutting
from adapter_server.bridge.frontend.reading.encoder import Encoder
from adapter_server.bridge.frontend.startup.engine import Running
from adapter_server.bridge.frontend.text.bounds import truncating
from adapter_server.http.context import current_context, current_tenant
from adapter_server.queries.reading import Input, Message, Pair, Reading
from adapter_server.serving.lease import Lease

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")
# One job of the sandbox renders at most so many inputs, or little more than so many characters.
_JOB_INPUTS, _JOB_CHARACTERS = 64, 2**18


@dataclass(frozen=True)
class Inputs:
    running: Running
    lease: Lease
    query: Reading
    framing: Framing

    async def tokenize(self, inputs: Sequence[Input]) -> list[list[int]]:
        """All of `inputs` are of one type."""
        self.check_size(inputs)
        given: Any = inputs
        is_chat = _is_chat(first := inputs[0])
        if isinstance(first, list) and not is_chat:
            found = self._of_ids(given, self._asked)
        elif self.framing.messages:
            found = await self._through_own_template(given)
        elif is_chat:
            found = await self._of_chats(given)
        else:
            encoder = self._encoder(adds_special_tokens=True)
            found = await self._each(partial(_with_prompt, encoder, self.prompt), given)
        for index, ids in enumerate(found):
            if not (ids or _characters(inputs[index])):
                raise RequestError(f"input {index} is empty; leave it out")
            if not 0 < len(ids) <= self._room:
                raise RequestError(
                    f"input {index} is empty or over {self._room} tokens; send 1 to {self._room}, "
                    "or set truncate_prompt_tokens to -1"
                )
        return found

    def check_size(self, inputs: Sequence[Input]) -> None:
        limits = self.running.limits
        if len(inputs) > limits.max_request_sequences:
            raise RequestError(
                f"it has over {limits.max_request_sequences} inputs; split the request, or raise "
                "--max-request-sequences"
            )
        # A body has a prompt or a query only once, and each input repeats it.
        shared = len(self.prompt) + len(str(self.query.chat_variables))
        size = sum(shared + _characters(each) for each in inputs)
        if size > limits.max_request_bytes and current_context.get(None) is not None:
            raise RequestError(
                f"its inputs, each with the query and the prompt, have over "
                f"{limits.max_request_bytes} characters; split the request, or raise "
                "--max-request-mib"
            )

    @cached_property
    def prompt(self) -> str:
        if self.query.instruction is not None:
            return self.query.instruction
        saved, name = dict(self.framing.prompts), self.query.prompt_name
        if name is not None and name not in saved:
            remedy = f"use one of {quote_some(saved)}" if saved else "give its text as instruction"
            raise RequestError(f"{self.lease.who} has no prompt {quote(name)}; {remedy}")
        return saved.get(name or self.framing.default_prompt_name or "", "")

    async def prompt_tokens(self) -> int:
        """How many first tokens of a text sentence-transformers counts as its prompt's."""
        if not self.prompt or self.framing.messages:
            return 0
        encoder = self._encoder(adds_special_tokens=True)
        (ids,) = await self._each(encoder.of_text, [self.prompt])
        return len(ids) - (bool(ids) and ids[-1] in encoder.tokenizer.all_special_ids)

    async def shortened(self, pairs: Sequence[Pair], most: tuple[int, int]) -> Sequence[Pair]:
        """Each text keeps at most so many tokens, or with 0 all."""
        self.check_size(pairs)
        if not any(most):
            return pairs
        beginning = self._encoder(adds_special_tokens=False).beginning
        return await self._each(
            lambda p: (beginning(p[0], most[0]), beginning(p[1], most[1])), pairs
        )

    @cached_property
    def _room(self) -> int:
        """One position is for the token that ends the request."""
        return self.running.base.max_model_len - self.lease.selection.virtual_tokens - 1

    @property
    def _asked(self) -> int:
        asked = self.query.truncate_prompt_tokens or 0
        return self._room if asked < 0 else asked

    @cached_property
    def _kept(self) -> int:
        limits = (self._asked, self.framing.max_tokens)
        # More than fit is no reason to cut more: that would read other tokens than were meant.
        return min(min(filter(None, limits), default=0), self._room + 1)

    @property
    def _is_left(self) -> bool:
        return (self.query.truncation_side or self.framing.truncation_side) == "left"

    def _encoder(self, *, adds_special_tokens: bool) -> Encoder:
        tokenizer = self.running.client.vocabularies.of(self.lease).renderer.tokenizer
        if tokenizer is None:
            raise RequestError("this server has no tokenizer; send token ids")
        asked = self.query.add_special_tokens
        adds = adds_special_tokens if asked is None else asked
        return Encoder(tokenizer, self._room, self._kept, self._is_left, adds)

    async def _each(
        self, work: Callable[[ItemT], ResultT], items: Sequence[ItemT]
    ) -> list[ResultT]:
        with truncating(bool(self._kept)):
            threads = self.running.client.vocabularies.threads
            return await threads.run(lambda _, each: [*map(work, each)], self.prompt, items)

    def _of_ids(self, inputs: Sequence[list[int]], kept: int) -> list[list[int]]:
        if self.query.prompt_name or self.query.instruction:
            raise RequestError("token ids are read as they are, with no prompt; send texts")
        return [cutting.cut(ids, kept or len(ids), is_left=self._is_left) for ids in inputs]

    async def _of_chats(self, inputs: Sequence[list[Message]]) -> list[list[int]]:
        """They are rendered as for generation."""
        if self.prompt:
            raise RequestError(f"{self.lease.who} puts its prompt only before a text; send input")
        usual = {"add_generation_prompt": False, "continue_final_message": False, "tools": None}
        style = self.running.chat_style.with_variables(usual | self.query.chat_variables)

        async def render(some: Sequence[list[Message]]) -> list[Any]:
            sent = ([message.as_sent() for message in chat] for chat in some)
            return [await rendering.chat_text(self.running, style, c, self.lease) for c in sent]

        rendered = await self._with_their_calls(render, inputs)
        if isinstance(rendered[0], list):
            return self._of_ids(rendered, self._kept)
        return await self._each(self._encoder(adds_special_tokens=False).of_text, rendered)

    async def _through_own_template(self, inputs: Sequence[Input]) -> list[list[int]]:
        """As sentence-transformers does with a model that takes messages."""
        encoder, given = self._encoder(adds_special_tokens=False), self.query.chat_variables
        if given.get("continue_final_message"):
            raise RequestError(f"{self.lease.who} takes no continue_final_message; leave it out")
        own = await self.running.templates.stored.of(self.lease.selection)
        template = await asyncio.to_thread(chats.template_of, own, self.running.base.checkpoint)
        variables = chats.variables_of(self.framing, encoder.tokenizer) | given

        async def texts_of(some: list[chats.Chat]) -> list[str]:
            with naming(self.running.name_of(self.lease)):
                job = partial(render_each, template, variables, some)
                return await in_turn(current_tenant(), job, FULL)

        async def render(some: Sequence[Input]) -> list[str]:
            return await texts_of([*map(self._as_chat, some)])

        found: list[list[int]] = []
        endings: dict[str, list[int]] = {}
        for some in _in_jobs(inputs, len(self.prompt)):
            texts = await self._with_their_calls(render, some)
            for each, ids in zip(some, await self._each(encoder.of_text, texts), strict=True):
                if self.framing.keeps_ending and 0 < self._kept <= len(ids):
                    samples = chats.with_other_texts(self._as_chat(each), self.framing)
                    if (key := json.dumps(samples)) not in endings:
                        one, other = await self._each(encoder.bare, await texts_of(samples))
                        endings[key] = cutting.common_ending(one, other)
                    ids = cutting.with_ending(ids, endings[key])
                found.append(ids)
        return found

    async def _with_their_calls(
        self, render: Callable[[Sequence[Any]], Awaitable[list[ResultT]]], inputs: Sequence[Any]
    ) -> list[ResultT]:
        """Renders `inputs`. A guard must not pass a tool call that it has never seen."""
        rendered = await render(inputs)
        for given, text in zip(inputs, rendered, strict=True):
            has_calls = _is_chat(given) and any(message.tool_calls for message in given)
            if has_calls and [text] == await render([[m.with_other_calls() for m in given]]):
                raise RequestError(
                    f"the chat template of {self.lease.who} leaves out tool calls; write them "
                    "into the content as in training, or add it with a template that reads them"
                )
        return rendered

    def _as_chat(self, given: Any) -> chats.Chat:
        if _is_chat(given):
            return chats.framed([message.as_sent() for message in given], self.prompt, self.framing)
        return chats.as_chat(
            [given] if isinstance(given, str) else given, self.prompt, self.framing
        )


def _with_prompt(encoder: Encoder, prompt: str, given: str | Pair) -> list[int]:
    if isinstance(given, str):
        return encoder.of_text(prompt + given)
    return encoder.of_pair(prompt + given[0], given[1])


def _is_chat(given: Input) -> bool:
    return isinstance(given, list) and bool(given) and isinstance(given[0], Message)


def _characters(given: Any) -> int:
    if _is_chat(given):
        return sum(len(message.content or "") for message in given)
    return sum(map(len, given)) if isinstance(given, tuple) else len(given)


def _in_jobs(inputs: Sequence[Input], shared: int) -> Iterator[Sequence[Input]]:
    first, size = 0, 0
    for end, each in enumerate(inputs, 1):
        size += shared + _characters(each)
        if size >= _JOB_CHARACTERS or end - first == _JOB_INPUTS or end == len(inputs):
            yield inputs[first:end]
            first, size = end, 0
