"""Sends many requests with prompts at a time, and sends again those that may go through later."""

import re
import time
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from itertools import islice
from queue import SimpleQueue
from threading import Thread
from typing import Any, Self, TypeVar

import httpx
import msgspec

from adapter_commons.errors import BusyError
from adapter_server.client.api import Connection, Json, UnreachableError
from adapter_server.startup.flags import positive

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")
_MAX_CONCURRENCY = 1024
_PAUSE_SECONDS = 1
# How often a request is sent while the server is busy, and while it or an adapter is unavailable.
_TRIES_IF_BUSY, _TRIES = 600, 4
_OF_ONE_REQUEST = (HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.INTERNAL_SERVER_ERROR)
_SIGNS_OF_A_CUT = re.compile(rb'"abort"|"cancelled"|"type":"message"')
_JSON = {"Content-Type": "application/json"}


def concurrency(text: str) -> int:
    """The type of that flag."""
    if (count := positive(text)) > _MAX_CONCURRENCY:
        raise ArgumentTypeError(f"it is over the limit of {_MAX_CONCURRENCY}; lower it")
    return count


class Sender:
    def __init__(self, server: Connection, concurrency: int) -> None:
        self._server, self._sessions = server, server.sessions(concurrency)
        self._idle: SimpleQueue[httpx.Client] = SimpleQueue()
        for session in self._sessions:
            self._idle.put(session)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for session in self._sessions:
            session.close()

    def call(self, path: str, **body: Any) -> Json:
        """A refusal raises."""
        reply = self.post(path, msgspec.json.encode(body))
        if not reply.is_success:
            raise self._server.refusal(reply)
        found: Json = reply.json()
        return found

    def post(self, path: str, body: bytes) -> httpx.Response:
        """The reply may be a refusal. A fault that all requests would meet raises."""
        session, failures = self._idle.get(), 0
        try:
            for _ in range(_TRIES_IF_BUSY):
                try:
                    reply = self._answer(session, path, body)
                except UnreachableError:
                    if (failures := failures + 1) == _TRIES:
                        raise
                else:
                    if reply.status_code == HTTPStatus.SERVICE_UNAVAILABLE:
                        if (failures := failures + 1) == _TRIES:
                            return reply
                    elif reply.status_code != HTTPStatus.TOO_MANY_REQUESTS and not _is_cut(reply):
                        return reply
                time.sleep(_PAUSE_SECONDS)
            raise BusyError("the server has been busy or pausing for ten minutes; try again later")
        finally:
            self._idle.put(session)

    def each(
        self, work: Callable[[ItemT], ResultT], items: Iterable[ItemT]
    ) -> Iterator[tuple[ItemT, ResultT]]:
        """In the order in which they end. It takes an item only when a thread is free for it.

        The threads are daemons, so that Ctrl+C waits for no answer.
        """
        todo: SimpleQueue[tuple[ItemT] | None] = SimpleQueue()
        done: SimpleQueue[tuple[ItemT, ResultT] | Exception] = SimpleQueue()

        def keep_working() -> None:
            while given := todo.get():
                try:
                    done.put((given[0], work(*given)))
                except Exception as error:
                    done.put(error)

        unstarted, running = iter(items), 0
        try:
            for item in islice(unstarted, len(self._sessions)):
                Thread(target=keep_working, daemon=True).start()
                todo.put((item,))
                running += 1
            while running:
                if isinstance(ended := done.get(), Exception):
                    raise ended
                yield ended
                try:
                    todo.put((next(unstarted),))
                except StopIteration:
                    running -= 1
        finally:
            for _ in self._sessions:
                todo.put(None)

    def _answer(self, session: httpx.Client, path: str, body: bytes) -> httpx.Response:
        with self._server.reaching():
            reply = session.post(path, content=body, headers=_JSON)
        # httpx leaves a cycle, in which buffers would fragment the heap until a collection.
        reply.stream = httpx.ByteStream(b"")
        # Any other page is a proxy's, or another program's.
        is_about_request = is_json(reply) or reply.status_code in _OF_ONE_REQUEST
        is_about_request |= reply.is_success and "X-Request-Id" in reply.headers
        if reply.status_code == HTTPStatus.UNAUTHORIZED or not is_about_request:
            raise self._server.refusal(reply)
        return reply


def _is_cut(reply: httpx.Response) -> bool:
    """Whether a pause of the engine has ended the answer. Each API says so in its own way."""
    if not (is_json(reply) and _SIGNS_OF_A_CUT.search(reply.content)):
        return False
    found = reply.json()
    if found.get("type") == "message":
        return found.get("stop_reason") is None
    reasons = [choice.get("finish_reason") for choice in found.get("choices", ())]
    return "abort" in reasons or found.get("status") == "cancelled"


def is_json(reply: httpx.Response) -> bool:
    return bool(reply.headers.get("content-type", "").startswith("application/json"))
