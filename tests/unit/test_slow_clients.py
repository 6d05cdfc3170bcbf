"""A client that sends or reads too slowly is dropped, and a reply can be ended with its reason."""

import asyncio
import json

import pytest
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from adapter_commons.errors import UnavailableError
from adapter_server.http import body_limit, reply
from adapter_server.http.body_limit import BodyLimit, BodySizes

SCOPE = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": []}


async def never():
    await asyncio.Event().wait()


def test_a_body_that_trickles_gets_a_408(monkeypatch):
    monkeypatch.setattr(body_limit, "BODY_SECONDS", 0.05)
    sent = []

    async def trickle():
        await asyncio.sleep(0.01)
        return {"type": "http.request", "body": b" ", "more_body": True}

    async def send(message):
        sent.append(message)

    async def route(scope, receive, _):
        with pytest.raises(ClientDisconnect):
            await Request(scope, receive).body()

    asyncio.run(BodyLimit(route, BodySizes(1000, 1000))(SCOPE, trickle, send))
    assert (sent[0]["status"], b"too slowly" in sent[1]["body"]) == (408, True)


def test_a_large_reply_goes_out_in_pieces_and_an_unread_one_is_dropped(monkeypatch):
    monkeypatch.setattr(reply, "READ_SECONDS", 0.05)

    def received(reads):
        parts = []

        async def send(message):
            assert not passing.is_unread, "only a stream's outputs pile up"
            if len(parts) > reads:
                await never()
            parts.append(message.get("body", b""))

        passing = reply.Reply(never, send, lambda _: None)
        asyncio.run(Response(b"ab" * 2**19)(SCOPE, passing.receive, passing.send))
        return b"".join(parts)

    assert received(reads=100) == b"ab" * 2**19
    assert len(received(reads=1)) == 2**18


def test_a_stream_that_is_stopped_ends_with_an_error_event():
    sent = []

    async def send(message):
        sent.append(message)

    async def events():
        yield "data: 1\n\n"
        passing.stop(UnavailableError("the server stopped"))
        await never()

    async def run():
        stream = StreamingResponse(events(), media_type="text/event-stream")
        await stream(SCOPE, passing.receive, passing.send)
        await passing.finish(SCOPE)

    passing = reply.Reply(never, send, lambda _: None)
    asyncio.run(run())
    event = json.loads(sent[-1]["body"].removeprefix(b"event: error\ndata: "))
    assert (event["error"]["code"], sent[-1].get("more_body")) == (503, None)
