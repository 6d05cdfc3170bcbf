"""The forms of a row that TRL and sentence-transformers train on."""

import json
import re
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import takewhile
from math import isfinite
from typing import Any

from adapter_commons.errors import RequestError, quote, quote_some
from adapter_server.client.api import Json
from adapter_server.compare.files import Unreadable

# A plain text, or a chat.
Text = str | list[Json]
_QUERIES = ("query", "anchor", "question")
_POSITIVE = re.compile(r"pos|positives?|answer")
_NEGATIVE = re.compile(r"neg|negatives?|negative_\d+")
_ANSWERS = (
    "completion",
    "response",
    "output",
    "answer",
    "target",
    "solution",
    "reference",
    "expected",
)
_FORMS = (
    "`messages`; `prompt` and `completion`; `chosen` and `rejected`; `text` and `label`; or "
    "`query` and `positive`"
)


@dataclass(frozen=True)
class Answered:
    """For a model that generates. Either of `prompt` and `whole` may be missing."""

    prompt: Text | None
    # The prompt with its answer.
    whole: Text | None
    # TRL's loss leaves the prompt out only if the row gives it apart.
    masks_prompt: bool
    # `tools` and `chat_template_kwargs`.
    options: Json = field(default_factory=dict)

    @property
    def expected(self) -> str | None:
        """The answer, if it is one text."""
        if self.prompt is None or self.whole is None:
            return None
        if isinstance(rest := self.whole[len(self.prompt) :], str):
            return rest
        is_plain = len(rest) == 1 and not rest[0].get("tool_calls")
        return content if is_plain and isinstance(content := rest[0].get("content"), str) else None


@dataclass(frozen=True)
class Preferred:
    """`chosen` and `rejected` start with `prompt`."""

    prompt: Text
    chosen: Text
    rejected: Text
    options: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Labelled:
    # The fields that give `/classify` its input.
    input: Json
    label: str | float | list[Any]


@dataclass(frozen=True)
class Ranked:
    query: str
    positives: list[str]
    negatives: list[str]


Example = Answered | Preferred | Labelled | Ranked


def example_of(record: object) -> Example:
    if isinstance(record, Unreadable):
        raise RequestError(record.reason)
    if not isinstance(record, dict):
        raise RequestError(f"it is not an object; give {_FORMS}")
    try:
        json.dumps(record, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise RequestError("it holds half of a surrogate pair, which is no text") from error
    # `datasets` writes null for a column that only other rows have.
    row = {name: value for name, value in record.items() if value is not None}
    if "conversations" in row:
        row.setdefault("messages", row["conversations"])
    if row.keys() & {"image", "images"}:
        raise RequestError("it has images, and only text can be compared")
    if row.keys() & {"chosen", "rejected"}:
        return _preferred(row)
    if "completion" in row:
        if row.get("label") is False:
            raise RequestError("its `label` marks a bad completion, whose loss should not be low")
        prompt = _text(row, "prompt")
        return Answered(prompt, _joined(prompt, row, "completion"), True, _options(row))
    if row.keys() & {"label", "labels"}:
        return _labelled(row)
    if "messages" in row:
        chat = _chat(row["messages"], "messages")
        if chat[-1]["role"] == "user":
            return Answered(chat, chat, False, _options(row))
        asked = chat[:-1] if chat[-1]["role"] == "assistant" else None
        return Answered(asked or None, chat, False, _options(row))
    if row.keys() & _QUERIES:
        return _ranked(row)
    if "prompt" in row:
        for name in row:
            if get_close_matches(name.lower(), _ANSWERS, cutoff=0.8):
                raise RequestError(f"it has {quote(name)}; name the answer `completion`")
        return Answered(_text(row, "prompt"), None, True, _options(row))
    if "text" in row:
        return Answered(None, _string(row, "text"), False)
    raise RequestError(f"it has {quote_some(row) or 'no fields'}; give {_FORMS}")


def shared_length(one: Any, other: Any) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))


def _preferred(row: Json) -> Preferred:
    chosen, rejected = _text(row, "chosen"), _text(row, "rejected")
    if type(chosen) is not type(rejected) or chosen == rejected:
        raise RequestError("`chosen` and `rejected` must be two different texts, or two chats")
    # Some files repeat a chat's first message as a text.
    if "prompt" in row and type(prompt := _text(row, "prompt")) is type(chosen):
        wholes = (_joined(prompt, row, name) for name in ("chosen", "rejected"))
        return Preferred(prompt, next(wholes), next(wholes), _options(row))
    length = min(shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
    # TRL gives the answers the space before them.
    length -= chosen[length - 1 : length] == " "
    if not length and not isinstance(chosen, str):
        raise RequestError("`chosen` and `rejected` share no prompt; give `prompt` as a chat")
    return Preferred(chosen[:length], chosen, rejected, _options(row))


def _labelled(row: Json) -> Labelled:
    label = row["label" if "label" in row else "labels"]
    if isinstance(label, dict) or (isinstance(label, float) and not isfinite(label)):
        raise RequestError("`label` must be a name, a number, or a list of those")
    if "messages" in row:
        return Labelled({"messages": _chat(row["messages"], "messages"), **_options(row)}, label)
    text = _string(row, "text")
    return Labelled(
        {"input": [(text, _string(row, "text_pair"))] if "text_pair" in row else text}, label
    )


def _ranked(row: Json) -> Ranked:
    def texts(pattern: re.Pattern[str]) -> list[str]:
        values = (value for name, value in row.items() if pattern.fullmatch(name))
        found = [text for each in values for text in (each if isinstance(each, list) else [each])]
        if not all(isinstance(text, str) and text for text in found):
            raise RequestError("`positive` and `negative` must be texts, or lists of texts")
        return list(dict.fromkeys(found))

    if not (positives := texts(_POSITIVE)):
        raise RequestError("it has a query and no `positive`, which is the text that answers it")
    query = _string(row, next(name for name in _QUERIES if name in row))
    return Ranked(query, positives, [text for text in texts(_NEGATIVE) if text not in positives])


def _joined(prompt: Any, row: Json, name: str) -> Text:
    if isinstance(rest := _text(row, name), str) != isinstance(prompt, str):
        raise RequestError(f"one of `prompt` and `{name}` is a chat, and the other is not")
    whole: Text = prompt + rest
    return whole


def _text(row: Json, name: str) -> Text:
    return _chat(row[name], name) if isinstance(row.get(name), list) else _string(row, name)


def _string(row: Json, name: str) -> str:
    if not isinstance(text := row.get(name), str):
        raise RequestError(f"`{name}` is not a text" if name in row else f"it has no `{name}`")
    return text


def _chat(given: object, name: str) -> list[Json]:
    if not (isinstance(given, list) and given and all(isinstance(each, dict) for each in given)):
        raise RequestError(f"`{name}` is not a list of messages")
    return [_message(each, name) for each in given]


def _message(given: Json, name: str) -> Json:
    """As the server takes it. TRL also reads ShareGPT's names, and calls with plain arguments."""
    renamed = {"from": "role", "value": "content"}
    message = {renamed.get(key, key): value for key, value in given.items() if value is not None}
    if not isinstance(message.get("role"), str) or not message.keys() & {"content", "tool_calls"}:
        raise RequestError(f"a message of `{name}` lacks its `role` or its `content`")
    try:
        calls = [_call(call, at) for at, call in enumerate(message.pop("tool_calls", ()))]
    except (TypeError, KeyError, AttributeError) as error:
        raise RequestError(f"a tool call in `{name}` has no `function` with a name") from error
    return message | ({"tool_calls": calls} if calls else {})


def _call(call: Json, at: int) -> Json:
    given = call["function"].get("arguments") or {}
    function = {"name": call["function"]["name"]}
    function["arguments"] = given if isinstance(given, str) else json.dumps(given)
    return {"id": call.get("id") or f"call{at:05}", "type": "function", "function": function}


def _options(row: Json) -> Json:
    options = {name: row[name] for name in ("tools", "chat_template_kwargs") if row.get(name)}
    if isinstance(tools := options.get("tools"), str):
        try:
            options["tools"] = json.loads(tools)
        except ValueError as error:
            raise RequestError("`tools` is a text that is not JSON") from error
    return {name: value for name, value in options.items() if value}
