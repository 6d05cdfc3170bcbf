"""Keeps xgrammar's parsers off the event loop, where vLLM calls them before it generates.

It does so as it reads a body with a structural tag, and in tool parsers, to learn whether xgrammar
takes a schema or to get its text in EBNF. Those callers cannot wait. So a call whose answer is not
known yet ends the rendering, which starts again once a sandbox has given that answer.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from hashlib import sha256
from typing import Any, TypeVar

from cachetools import LRUCache
from xgrammar import Grammar

from adapter_commons.errors import RequestError
from adapter_commons.sandbox.pool import JobError, LimitError
from adapter_commons.sandbox.queues import QUICK, Budget, in_turn
from adapter_server.bridge.frontend.grammars import trial
from adapter_server.http.context import current_tenant

ResultT = TypeVar("ResultT")
# The grammar in EBNF, or else xgrammar's error.
_Answer = tuple[str | None, str | None]

_METHODS = ("from_json_schema", "from_regex", "from_ebnf", "from_lark", "from_structural_tag")
_MAX_NEW_SCHEMAS = 512
_answers: LRUCache[tuple[str, bytes], _Answer] = LRUCache(
    8 * 2**20, getsizeof=lambda answer: 256 + len(answer[0] or answer[1] or "")
)
# Inside `with_parsed_grammars`, the answers that this request has waited for.
_awaited: ContextVar[dict[tuple[str, bytes], _Answer]] = ContextVar("awaited")


class _Call:
    def __init__(self, method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._given = method, arguments, options
        self._text = repr(self._given)
        self.key = current_tenant(), sha256(self._text.encode()).digest()

    def run(self, budget: Budget) -> _Answer:
        trial.check_length(self._text)
        text, error = trial.SANDBOX.run(f"{trial.JOBS}:parse", *self._given, **budget)
        if len(text or "") > 8 * trial.MAX_GRAMMAR_BYTES:
            raise LimitError("is too long when it is written out as rules")
        return text, error

    def __str__(self) -> str:
        """Stands for the grammar where nothing can wait, and is parsed only if its text is read."""
        try:
            return _text_of(self.run(QUICK))
        except JobError as error:
            raise RequestError(trial.refusal(error)) from error


class _Unknown(BaseException):
    """Not an `Exception`, which vLLM would take to mean that xgrammar refuses the schema."""


def keep_parsers_off_the_loop() -> None:
    for method in _METHODS:
        if not isinstance(plain := getattr(Grammar, method, None), partial | None):
            setattr(Grammar, method, staticmethod(partial(_parse, plain, method)))


async def with_parsed_grammars(render: Callable[[], Awaitable[ResultT]]) -> ResultT:
    awaited: dict[tuple[str, bytes], _Answer] = {}
    token = _awaited.set(awaited)
    try:
        for _ in range(_MAX_NEW_SCHEMAS):
            try:
                return await render()
            except _Unknown as unknown:
                call = unknown.args[0]
            answer = await in_turn(current_tenant(), call.run, trial.FULL)
            awaited[call.key] = _answers[call.key] = answer
            if sum(len(text or "") for text, _ in awaited.values()) > _answers.maxsize:
                break
    except JobError as error:
        raise RequestError(trial.refusal(error)) from error
    finally:
        _awaited.reset(token)
    raise RequestError("the tools have too many or too large schemas; send fewer tools")


def _parse(plain: Any, method: str, /, *arguments: Any, **options: Any) -> Any:
    try:
        asyncio.get_running_loop()
    except RuntimeError:  # An engine in this process, whose grammars have passed their trials.
        return plain(*arguments, **options)
    call, awaited = _Call(method, arguments, options), _awaited.get(None)
    if awaited is None:
        # The caller takes it as valid. The trial of the request's grammar comes later.
        return call
    if answer := awaited.get(call.key) or _answers.get(call.key):
        return _text_of(answer)
    raise _Unknown(call)


def _text_of(answer: _Answer) -> str:
    text, error = answer
    if text is None:
        raise RuntimeError(error)
    return text
