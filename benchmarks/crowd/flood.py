"""Makes a loud tenant's calls in the background, and hangs up on them when the block is left."""

import asyncio
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx

from benchmarks.crowd.loud import Call

_PIECE = 2**16
_ERROR = re.compile(rb'"error": ?\{.*?"code": ?(\d{3})', re.DOTALL)
# A call, its status or that of its stream's error event, and the end of its reply.
Outcome = tuple[Call, int, str]


@contextmanager
def flooding(url: str, key: str, clients: Sequence[Iterable[Call]]) -> Iterator[list[Outcome]]:
    """All clients run at once. The list fills with the calls that get a whole reply."""
    outcomes: list[Outcome] = []
    done = threading.Event()

    async def client(calls: Iterable[Call]) -> None:
        for call in calls:
            outcomes.append(outcome := await _make(call, httpx.URL(url), key))
            if outcome[1] == httpx.codes.TOO_MANY_REQUESTS:
                await asyncio.sleep(0.05)

    async def run() -> None:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(client(calls)) for calls in clients]
            await asyncio.to_thread(done.wait)
            for task in tasks:
                task.cancel()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(asyncio.run, run())
        try:
            yield outcomes
        finally:
            done.set()
        running.result()


async def _make(call: Call, url: httpx.URL, key: str) -> Outcome:
    reader, writer = await asyncio.open_connection(url.host, url.port)
    sending = asyncio.create_task(_send(call, key, writer))
    try:
        if not call.reads:
            await asyncio.Event().wait()
        status, end = int((await reader.readline()).split()[1]), b""
        while part := await reader.read(_PIECE):
            end = (end + part)[-600:]
        error = _ERROR.search(end)
        return call, int(error[1]) if error else status, end.decode(errors="replace")
    except (ConnectionError, IndexError):
        # The server closes the line when it refuses a body that is still coming.
        return call, 400 if len(call.body) > _PIECE else 599, "the connection was closed"
    finally:
        sending.cancel()
        writer.transport.abort()


async def _send(call: Call, key: str, writer: asyncio.StreamWriter) -> None:
    size = "Transfer-Encoding: chunked" if call.is_chunked else f"Content-Length: {len(call.body)}"
    head = [f"{call.method} {call.path} HTTP/1.1", "Host: 127.0.0.1", "Connection: close", size]
    head += [f"Authorization: Bearer {key}", f"Content-Type: {call.content_type}", "", ""]
    writer.write("\r\n".join(head).encode())
    piece = 16 if call.trickles else _PIECE
    with suppress(ConnectionError):
        for at in range(0, len(call.body), piece):
            part = call.body[at : at + piece]
            writer.write(b"%x\r\n%s\r\n" % (len(part), part) if call.is_chunked else part)
            await writer.drain()
            await asyncio.sleep(0.1 * call.trickles)
        writer.write(b"0\r\n\r\n" if call.is_chunked else b"")
