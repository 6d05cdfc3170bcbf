"""Pauses the engine or puts it to sleep, and ends a pause that nobody else does."""

import asyncio
import logging
from typing import Any

from vllm import envs
from vllm.platforms import current_platform

from adapter_commons.errors import ConflictError, RequestError
from adapter_server.bridge.frontend.rpc import EngineWorkers
from adapter_server.replies import EngineState

logger = logging.getLogger(__name__)


class Pauses:
    """Its methods are those of vLLM's `EngineClient`.

    Calls take turns: a wake-up that overtook a sleep would leave an engine without its memory.
    """

    def __init__(self, workers: EngineWorkers, max_seconds: int) -> None:
        self._engine, self._awake, self._max_seconds = workers.engine, workers.awake, max_seconds
        self._turn, self._is_paused = asyncio.Lock(), False
        self._timer: asyncio.Task[None] | None = None

    @property
    def state(self) -> EngineState:
        return "asleep" if not self._awake.is_set() else "paused" if self._is_paused else "running"

    async def pause_generation(self, **options: Any) -> None:
        async with self._turn:
            # Clearing the cache of a sleeping engine would touch memory that it has given up.
            if self._awake.is_set():
                try:
                    await self._engine.pause_generation(**options)
                finally:
                    self._note(is_paused=True)

    async def resume_generation(self) -> None:
        async with self._turn:
            if not self._awake.is_set():
                raise ConflictError("the engine is asleep; wake it with POST /wake_up")
            await self._engine.resume_generation()
            self._note(is_paused=False)

    def check_sleep(self, level: int) -> None:
        if level not in (0, 1):
            raise RequestError(
                "that level would discard the base model's weights, and every answer after waking "
                "would be wrong; sleep at level 1"
            )
        if level and not (current_platform.is_cpu() or self._engine.model_config.enable_sleep_mode):
            raise RequestError("this engine cannot sleep; restart it with --enable-sleep-mode")

    async def sleep(self, level: int = 1, *args: Any, **options: Any) -> None:
        """Level 0 is a pause. Any other frees memory that may be taken meanwhile, so it lasts."""
        async with self._turn:
            was_awake = self._awake.is_set()
            if level:
                self._awake.clear()
            try:
                await self._engine.sleep(level, *args, **options)
            except Exception:
                if was_awake:
                    self._awake.set()
                raise
            finally:
                self._note(is_paused=self._awake.is_set())

    async def wake_up(self, *args: Any, **options: Any) -> bool:
        async with self._turn:
            is_awake: bool = await self._engine.wake_up(*args, **options)
            if is_awake:
                self._awake.set()
                self._note(is_paused=False)
            return is_awake

    def _note(self, *, is_paused: bool) -> None:
        if self._timer:
            self._timer.cancel()
        # In dev mode, weights may be half replaced, or the cache released, during a pause.
        is_timed = is_paused and not envs.VLLM_SERVER_DEV_MODE
        self._timer = asyncio.create_task(self._resume_later()) if is_timed else None
        self._is_paused = is_paused

    async def _resume_later(self) -> None:
        await asyncio.sleep(self._max_seconds)
        async with self._turn:
            logger.warning("Nobody ended the pause within %d s, so it ends now", self._max_seconds)
            await self._engine.resume_generation()
            self._is_paused = False
