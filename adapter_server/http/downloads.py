"""Sends a file to a client that must keep reading."""

import asyncio
import logging

from starlette.responses import FileResponse
from starlette.types import Message, Receive, Scope, Send

logger = logging.getLogger(__name__)

CHUNK_SECONDS = 20


class Download(FileResponse):
    """It is cut off if one chunk takes too long, so its whole time is bounded by its size."""

    chunk_size = 2**20

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(CHUNK_SECONDS):
                await send(message)

        try:
            await super().__call__(scope, receive, send_in_time)
        except* TimeoutError:
            logger.warning("The download of %s was cut off, since it was not read", self.filename)
