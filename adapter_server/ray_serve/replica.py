"""One engine with the server's own application, which gets its requests from the ingress."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack
from typing import Any

from ray import serve
from starlette.datastructures import MutableHeaders
from starlette.types import Message, Scope

from adapter_server.bridge.importing import import_vllm
from adapter_server.http.bodies import replay
from adapter_server.http.headers import REPLICA_HEADER, VERSIONS_HEADER
from adapter_server.ray_serve.options import check_no_queue, spill_at

# With a later version, Starlette would not listen for a client that has left.
_ASGI = {"version": "3.0", "spec_version": "2.3"}
_FRESH = (b"cache-control", b"no-cache")


class Replica:
    # Ray awaits it.
    async def __init__(self, model: str, settings: Mapping[str, Any]) -> None:  # type: ignore[misc]
        self._stack = AsyncExitStack()
        context = serve.get_replica_context()
        self._id: str = context.replica_id.unique_id
        self._requests: set[asyncio.Task[None]] = set()
        # Ray calls `reconfigure` only once the engine has started, which is late for a refusal.
        check_no_queue(context._deployment_config.max_ongoing_requests)
        self._spill_at = spill_at(context._deployment_config.user_config)
        import_vllm()
        from adapter_server.bridge.frontend.http.launch import start_behind_proxy

        self._running, self._app = await start_behind_proxy(model, settings, self._stack)
        # The first kind that is served: LoRA, or else soft prompts.
        room = next(r.loaded for r in self._running.limits.rooms.values() if not r.off)

        # Ray only keeps the list of what is warm here. The server loads and evicts.
        async def note_warm(model: str) -> None:
            pass

        self._note_warm = serve.multiplexed(note_warm, max_num_models_per_replica=room)

    async def __del__(self) -> None:
        await self._stack.aclose()

    async def reconfigure(self, user_config: object) -> None:
        self._spill_at = spill_at(user_config)

    async def check_health(self) -> None:
        await self._running.client.check_health()

    async def answer(
        self, scope: Scope, body: bytes, model: str = ""
    ) -> AsyncIterator[list[Message]]:
        """The reply's ASGI messages, as many at a time as are ready.

        A busy replica gives none to a request that came here because its adapter is warm.
        """
        if serve.get_multiplexed_model_id() and len(self._requests) >= self._spill_at:
            return
        sent: asyncio.Queue[Message | None] = asyncio.Queue()
        client_left = asyncio.Event()

        async def disconnect() -> Message:
            await client_left.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers[REPLICA_HEADER] = self._id
                # Not sooner: a replica that had to refuse the adapter must not attract it.
                if model and VERSIONS_HEADER in headers:
                    await self._note_warm(model)
            sent.put_nowait(message)

        # A task of its own: vLLM aborts a request on a disconnect, and not when it is cancelled.
        task = asyncio.create_task(
            self._app({**scope, "asgi": _ASGI}, replay(body, disconnect), send)
        )
        self._requests.add(task)
        task.add_done_callback(self._requests.discard)
        task.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            ready: list[Message | None] = []
            while None not in ready:
                ready = [await sent.get(), *(sent.get_nowait() for _ in range(sent.qsize()))]
                if messages := list(filter(None, ready)):
                    yield messages
            task.result()
        finally:
            client_left.set()

    async def metrics(self, headers: list[tuple[bytes, bytes]]) -> tuple[str, int, bytes]:
        """This replica's id, and the status and body of its reply."""
        scope = {"type": "http", "method": "GET", "path": "/metrics", "root_path": ""}
        replies = self.answer({**scope, "query_string": b"", "headers": [*headers, _FRESH]}, b"")
        start, *parts = [message async for messages in replies for message in messages]
        return self._id, start["status"], b"".join(part.get("body", b"") for part in parts)
