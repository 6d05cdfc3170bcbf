"""Checks a body's long lists before a route does.

A route's validator describes each wrong entry of a list, which takes seconds for a long one.
"""

from typing import Any

import msgspec

from adapter_commons.errors import RequestError
from adapter_server.http.bodies import Fields

_LONG = 1000
# These stop at the first wrong entry.
_OWN_ROUTES = ("/classify", "/embeddings", "/moderations", "/rerank", "/score")
# The field with a route's prompts, where vLLM puts no limit on their number.
_BATCHES = {"/generative_scoring": "items", "/chat/completions/batch": "messages"}
_MIN_BATCH, _SEQUENCES_PER_PROMPT = 1024, 16


class _Message(msgspec.Struct):
    role: str
    content: str | dict[str, msgspec.Raw] | list[str | dict[str, msgspec.Raw]] | None = None


_IDS = ("allowed_token_ids", "stop_token_ids", "logprob_token_ids", "label_token_ids", "token_ids")
# Their exact limits come later, once a route has spent seconds on a list like this.
_SHORT_LISTS, _FAR_TOO_LONG = (*_IDS[:3], "stop", "stop_sequences", "bad_words"), 2**14
# What each may be, if it is a list.
_FORMS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys((*_IDS, "tokens", "query"), (list[int],)),
    **dict.fromkeys(("prompt", "items"), (list[int], list[str], list[list[int]])),
    **dict.fromkeys(("stop", "stop_sequences", "bad_words", "prompt_embeds"), (list[str],)),
    **dict.fromkeys(("input", "tools", "documents"), (list[str | dict[str, msgspec.Raw]],)),
    "messages": (list[_Message], list[list[_Message]]),
}


def check_long_lists(path: str, fields: Fields, max_sequences: int) -> None:
    lists = {name: bytes(fields[name]) for name in _FORMS.keys() & fields.keys()}
    limit = max(max_sequences // _SEQUENCES_PER_PROMPT, _MIN_BATCH)
    for name, given in lists.items():
        if not given.startswith(b"[") or given.count(b",") < _LONG or path.endswith(_OWN_ROUTES):
            continue
        is_batch = any(path.endswith(end) and name == field for end, field in _BATCHES.items())
        count = len(_decoded(name, given))
        if name in _SHORT_LISTS and count > _FAR_TOO_LONG:
            raise RequestError(f"{name} has {count} entries, far over its limit; shorten it")
        if count > limit and is_batch:
            raise RequestError(
                f"{name} has more than {limit} entries; split the request, or raise "
                "--max-request-sequences"
            )


def _decoded(name: str, given: bytes) -> Any:
    complaints = []
    for form in _FORMS[name]:
        try:
            return msgspec.json.decode(given, type=form, strict=False)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            complaints.append(str(error))
    raise RequestError(f"{name} is not valid ({'; or '.join(complaints)}); correct it")
