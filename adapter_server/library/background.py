"""An event loop in a thread of its own, so that callers need none, and a notebook may have one."""

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from typing import Any, TypeVar

from adapter_commons.errors import RefusalError, RequestError

ResultT = TypeVar("ResultT")


class Background:
    def __init__(self) -> None:
        # What lives on the loop until `close`.
        self.stack = AsyncExitStack()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def call(self, work: Coroutine[Any, Any, ResultT]) -> ResultT:
        """Waits for `work`, and cancels it on Ctrl-C."""
        if not self._thread.is_alive():
            work.close()
            raise RequestError("this LLM is closed; make a new one")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        except Exception as error:
            # On its way through vLLM, a refusal is wrapped in an error that vLLM's routes know.
            if isinstance(error.__cause__, RefusalError) and not isinstance(error, RefusalError):
                raise error.__cause__ from None
            raise
        finally:
            future.cancel()

    def close(self) -> None:
        # The garbage collector may call this on any thread, and the loop cannot wait for itself.
        if threading.current_thread() is self._thread:
            threading.Thread(target=self.close).start()
            return
        try:
            self.call(self._wind_up())
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _wind_up(self) -> None:
        await self.stack.aclose()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
