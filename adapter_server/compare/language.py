"""Measures a model that generates. A row's tokens and its mask are those that TRL makes."""

import json
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

from adapter_commons.errors import RefusalError, RequestError
from adapter_server.client.api import Json
from adapter_server.client.sending import Sender
from adapter_server.compare.examples import Answered, Preferred, Text, shared_length
from adapter_server.compare.measures import Observation, Settings

# An answer may be twice as long as the given one, and so many tokens more.
_SPARE_TOKENS = 32
_TOKENS_WITHOUT_ANSWER = 256


def ended(text: Text, card: Json) -> Text:
    """TRL ends a plain text with the end token, and leaves that to a chat's template."""
    end = card.get("eos_token") or ""
    return text.removesuffix(end) + end if isinstance(text, str) else text


@dataclass(frozen=True)
class LanguageModel:
    sender: Sender
    # It names exact versions.
    model: str
    card: Json
    settings: Settings

    def answered(self, row: Answered) -> Observation:
        found, given = Observation(), None
        prompt = self._tokens(row.prompt, row.options, is_prompt=True) if row.prompt else []
        if row.whole is not None:
            whole = self._tokens(ended(row.whole, self.card), row.options)
            start = shared_length(prompt, whole)
            places = set(range(start if row.masks_prompt else 0, len(whole)))
            if self.settings.assistant_only and isinstance(row.whole, list):
                places &= self._of_assistant(row.whole, row.options, whole)
            self._note_loss(found, whole, places)
            given = len(whole) - start if row.whole != row.prompt else None
        if row.prompt:
            self._generate(found, row.prompt, row.options, len(prompt), given)
        if found.answer is not None:
            expected = row.expected and row.expected.removesuffix(self.card.get("eos_token") or "")
            if expected is not None:
                found.note(exact_match=found.answer.strip() == expected.strip())
            if given is None or _is_json(expected or ""):
                found.note(valid_json=_is_json(found.answer))
        return found

    def preferred(self, row: Preferred) -> Observation:
        found, prompt = Observation(), self._tokens(row.prompt, row.options, is_prompt=True)
        both = [self._tokens(ended(t, self.card), row.options) for t in (row.chosen, row.rejected)]
        start = min(shared_length(prompt, whole) for whole in both)
        chosen, rejected = ((whole, set(range(start, len(whole)))) for whole in both)
        if self._note_loss(found, *chosen):
            margin = -found.values["loss"][0] - sum(self._logprobs(self.model, *rejected))
            found.note(preference_accuracy=margin > 0)
            if base := self.card.get("parent"):
                try:
                    before = [sum(self._logprobs(base, *each)) for each in (chosen, rejected)]
                    found.note(reward_accuracy=margin > before[0] - before[1])
                except RefusalError as error:
                    # The base model lacks the adapter's added tokens.
                    if error.status != HTTPStatus.BAD_REQUEST:
                        raise
        if row.prompt:
            self._generate(found, row.prompt, row.options, len(prompt), max(map(len, both)) - start)
        return found

    def _tokens(self, text: Text, options: Json, *, is_prompt: bool = False) -> list[int]:
        if isinstance(text, str):
            start = self.card.get("bos_token")
            body = {"prompt": text, "add_special_tokens": not (start and text.startswith(start))}
        else:
            body = {"messages": text, "add_generation_prompt": is_prompt, **options}
        tokens: list[int] = self.sender.call("/tokenize", model=self.model, **body)["tokens"]
        return tokens

    def _of_assistant(self, chat: list[Json], options: Json, whole: list[int]) -> set[int]:
        """From each generation prompt's end to that of the assistant's turn."""
        places: set[int] = set()
        for at, message in enumerate(chat):
            if at and message["role"] == "assistant":
                before = self._tokens(chat[:at], options, is_prompt=True)
                after = self._tokens(chat[: at + 1], options)
                places.update(range(shared_length(before, whole), shared_length(after, whole)))
        return places

    def _note_loss(self, found: Observation, tokens: list[int], places: set[int]) -> bool:
        found.is_cut = len(tokens) > self.settings.max_length
        if scores := self._logprobs(self.model, tokens, places):
            found.values["loss"] = (-sum(scores), len(scores))
        return bool(scores)

    def _logprobs(self, model: str, tokens: list[int], places: set[int]) -> list[float]:
        tokens = tokens[: self.settings.max_length]
        if not (scored := sorted(at for at in places if 0 < at < len(tokens))):
            return []
        body = {"prompt_logprobs": 0, "score_from": scored[0], "max_tokens": 1, "temperature": 0}
        reply = self.sender.call("/v1/completions", model=model, prompt=tokens, **body)
        entries = reply["choices"][0]["prompt_logprobs"]
        return [entries[at][str(tokens[at])]["logprob"] for at in scored]

    def _generate(
        self, found: Observation, prompt: Text, options: Json, length: int, given: int | None
    ) -> None:
        """`length` and `given` count the tokens of the prompt and of the row's own answer."""
        if (most := self.settings.max_new_tokens) is None:
            most = _TOKENS_WITHOUT_ANSWER if given is None else 2 * given + _SPARE_TOKENS
        if not most:
            return
        if (room := self.card["max_model_len"] - length) < 1:
            if found.values:
                return
            raise RequestError(f"its prompt of {length} tokens leaves no room for an answer")
        body = {"model": self.model, "max_tokens": min(most, room), "temperature": 0}
        if isinstance(prompt, str):
            tokens = self._tokens(prompt, options)
            reply = self.sender.call("/v1/completions", prompt=tokens, **body)
            found.answer = reply["choices"][0]["text"]
        else:
            # A call then stays in the text, and the server needs no parser for it.
            body |= options | ({"tool_choice": "none"} if "tools" in options else {})
            reply = self.sender.call("/v1/chat/completions", messages=prompt, **body)
            found.answer = reply["choices"][0]["message"]["content"] or ""
        reason = reply["choices"][0]["finish_reason"]
        found.note(did_not_stop=reason == "length", length=reply["usage"]["completion_tokens"])


def _is_json(text: str) -> bool:
    """Only an object or a list counts, since any number would."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(text, parse_constant=refuse), dict | list)
    return False
