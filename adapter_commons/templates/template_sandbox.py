"""Runs chat templates that the operator did not choose, so that a costly one harms nobody else."""

import asyncio
import threading
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from adapter_commons.errors import AdapterError
from adapter_commons.templates.sandbox import (
    CPU_SECONDS,
    JobError,
    LimitError,
    Sandbox,
    TimeLimitError,
)

ResultT = TypeVar("ResultT")

_JOBS = "adapter_commons.templates.template_jobs"
_QUICK_SECONDS = 0.1
# For requests. At most one of them runs a job that is known to be slow.
_PROCESSES = 3
_TRIAL = {
    "messages": [{"role": "user", "content": "Hello"}],
    "add_generation_prompt": True,
    "tools": None,
    "documents": None,
    "bos_token": "<s>",
    "eos_token": "</s>",
}

SANDBOX = Sandbox(keep=_PROCESSES)
_checking = threading.Semaphore(2)


def render(template: str, variables: Mapping[str, Any], seconds: float = CPU_SECONDS) -> str:
    """Blocks. Raises `JobError` if the template raises or passes a limit."""
    text, limit = SANDBOX.run(f"{_JOBS}:render", template, variables, seconds=seconds)
    if text is None:
        raise LimitError(f"writes more than {limit} characters")
    return str(text)


def check(template: str, *, with_trial: bool) -> None:
    """Refuses a template that does not compile, or that passes a limit on the shortest of chats."""
    with _checking:
        try:
            SANDBOX.run(f"{_JOBS}:variables", template)
            if with_trial:
                _try(template)
        except JobError as error:
            cause = error if isinstance(error, LimitError) else f"is not valid Jinja, and {error}"
            raise AdapterError(f"its chat template {cause}; correct or remove it") from error


def trial_text(template: str, content: object) -> str:
    """What it writes for one message of a user. Empty if it fails."""
    with _checking:
        try:
            return render(template, _TRIAL | {"messages": [{"role": "user", "content": content}]})
        except JobError:
            return ""


def _try(template: str) -> None:
    try:
        render(template, _TRIAL)
    except JobError as error:
        # A template may well reject this chat, for example because it wants a system message.
        if isinstance(error, LimitError):
            raise


class Turns:
    """Shares the sandbox among the requests of one event loop.

    Every job first gets a tenth of a second. The few that need more start again in a second queue,
    which has one process. In each queue an owner has one job at a time, so owners take turns.
    """

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_PROCESSES, "chat-template")
        self._slow = asyncio.Lock()
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    async def run(self, owner: Hashable, job: Callable[[float], ResultT]) -> ResultT:
        """`job` takes its limit in seconds, and blocks on the sandbox."""
        try:
            async with self._locks.setdefault((owner, "quick"), asyncio.Lock()):
                return await self._in_thread(job, _QUICK_SECONDS)
        except TimeLimitError:
            async with self._locks.setdefault((owner, "slow"), asyncio.Lock()), self._slow:
                return await self._in_thread(job, CPU_SECONDS)

    async def _in_thread(self, job: Callable[[float], ResultT], seconds: float) -> ResultT:
        running = asyncio.get_running_loop().run_in_executor(self._threads, job, seconds)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            # The job runs on after its client has left, so its turn must last as long.
            await asyncio.gather(running, return_exceptions=True)
            raise
