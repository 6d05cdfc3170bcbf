"""Makes sure that the workers load only stored files that are whole and that suit this engine."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from cachetools import TTLCache

from adapter_commons.errors import RefusalError, StorageError, UnavailableError
from adapter_commons.identity.adapter import Adapter, InlinePrompt, Kind
from adapter_commons.store.disk import Stamp, stamp_of
from adapter_commons.store.files import Store
from adapter_commons.store.packed import PackedCopies, PackedCopy
from adapter_server.kinds import read_adapter
from adapter_server.serving.checker import Checker
from adapter_server.serving.templates import Templates
from adapter_server.serving.workers import Workers

_PARALLEL_DOWNLOADS = 8
# Files that were refused are not read again for this long, unless they change.
_REFUSAL_SECONDS = 60
_TRUSTED_SECONDS = 5
# Adding the same content again replaces its files too, and that may happen during a load.
_LOAD_ATTEMPTS = 8


@dataclass(frozen=True)
class _Refusal:
    kind: type[RefusalError]
    message: str
    stamp: object


@dataclass(frozen=True)
class _Verified:
    # Of the files that the workers will read, from before they were verified.
    stamp: Stamp
    copy: PackedCopy | None = None


class Verifier:
    """It is the `Loader` of stored adapters, and of requests' own soft prompts."""

    def __init__(self, checker: Checker, store: Store, workers: Workers) -> None:
        self._checker, self._store, self._workers = checker, store, workers
        # Digests that have passed the checks on this engine, and why others failed to load.
        self._checked: set[str] = set()
        self._outlines: set[bytes] = set()
        self._checking: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()
        self._written: dict[str, tuple[object, float]] = {}
        self._failures: dict[str, str] = {}
        self._refusals: TTLCache[str, _Refusal] = TTLCache(math.inf, _REFUSAL_SECONDS)
        # Downloads have their own threads, so that a bucket that hangs delays no local load.
        self._download_threads = ThreadPoolExecutor(_PARALLEL_DOWNLOADS, "adapter-download")
        self._downloads: dict[str, asyncio.Task[None]] = {}
        most_loaded = sum(room.loaded for room in checker.limits.rooms.values())
        self.templates = Templates(store, self.download, most_loaded)
        self.packed: PackedCopies | None = None
        # What `verify` has found, until `load` takes it.
        self._verified: dict[str, _Verified] = {}

    async def download(self, adapter: Adapter) -> None:
        """A request calls this before it takes a slot. Concurrent callers share one download."""
        digest = adapter.digest
        if digest not in self._downloads:
            task = self._downloads[digest] = asyncio.create_task(self._verify(adapter))
            task.add_done_callback(lambda _: self._downloads.pop(digest))
        await asyncio.shield(self._downloads[digest])

    async def folder_of(self, adapter: Adapter, *, is_known: bool) -> Path:
        if not (is_known and self._store.is_here(adapter.digest)):
            await self.download(adapter)
        return self._store.path(adapter.digest)

    def was_written(self, digest: str) -> None:
        """The files were just written from checked tensors, so a load now need not hash them."""
        self._written[digest] = (self._store.stamp(digest), time.monotonic() + _TRUSTED_SECONDS)
        self.passed_checks(digest)

    def passed_checks(self, digest: str) -> None:
        self._checked.add(digest)
        self._failures.pop(digest, None)
        self.look_again(digest)

    def look_again(self, digest: str) -> None:
        """Another replica may have mended its files in the bucket."""
        self._refusals.pop(digest, None)

    def forget(self, digest: str) -> None:
        self._checked.discard(digest)
        self._written.pop(digest, None)
        self._failures.pop(digest, None)
        self.look_again(digest)

    def problem(self, adapter: Adapter) -> str | None:
        """Why a stored adapter cannot be served by this engine, as far as is known."""
        failures = filter(None, (self._failures.get(part.digest) for part in adapter.stored))
        return self._checker.misfit(adapter) or next(failures, None)

    async def check_servable(self, adapter: Adapter) -> None:
        self._checker.check_stored(adapter)
        for part in adapter.stored:
            await self._verify(part)

    async def verify(self, adapter: Adapter) -> None:
        """Comes before `load`. A LoRA that was just pushed is not packed: many serve only once."""
        if isinstance(adapter, InlinePrompt):
            return
        digest, copy = adapter.digest, None
        with self._store.hold(digest):
            is_settled = time.monotonic() > self._written.get(digest, (None, 0))[1]
            if self.packed and adapter.kind is Kind.LORA and is_settled:
                copy = await asyncio.to_thread(self.packed.find, digest)
            stamp = self._store.stamp(digest)
            async with self._behind_the_first_of_its_outline(adapter):
                await self._verify(adapter, is_packed=bool(copy and not copy.is_new))
        self._verified[digest] = _Verified(copy.stamp if copy else stamp, copy)

    async def _verify(self, adapter: Adapter, *, is_packed: bool = False) -> None:
        """An earlier run may have stored it for another dtype or other flags."""
        if isinstance(adapter, InlinePrompt):
            return
        digest, store = adapter.digest, self._store
        known, stamp = self._refusals.get(digest), store.stamp(digest)
        if known and known.stamp == stamp:
            raise known.kind(known.message)
        threads = None if store.is_here(digest) else self._download_threads
        try:
            with store.hold(digest):
                written, until = self._written.pop(digest, (None, 0))
                is_trusted = written == stamp and time.monotonic() <= until
                needs_no_files = is_packed and self._is_checked(adapter)
                if not (is_trusted or needs_no_files):
                    await asyncio.get_running_loop().run_in_executor(threads, store.verify, digest)
                if not (needs_no_files or self._is_checked(adapter)):
                    outline, base = self._outline(adapter), self._checker.base
                    reading = asyncio.to_thread(read_adapter, store.path(digest), base)
                    await self._checker.check(await reading)
                    self._outlines.update([outline] if outline else [])
                # Once it is loaded, it must serve chats too without its files.
                if adapter.has_chat_template:
                    await self.templates.get(adapter)
        except StorageError:
            raise
        except RefusalError as error:
            self._failures[digest] = str(error)
            self._refusals[digest] = _Refusal(type(error), str(error), stamp)
            raise
        self.passed_checks(digest)

    def _is_checked(self, adapter: Adapter) -> bool:
        is_exempt = adapter.digest in self._checked or adapter.kind is Kind.TOKENIZER
        return is_exempt or self._outline(adapter) in self._outlines

    @asynccontextmanager
    async def _behind_the_first_of_its_outline(self, adapter: Adapter) -> AsyncIterator[None]:
        """After a restart many LoRAs are asked for at once, and each would be read and checked."""
        async with AsyncExitStack() as turn:
            if not self._is_checked(adapter) and (outline := self._outline(adapter)):
                await turn.enter_async_context(self._checking.setdefault(outline, asyncio.Lock()))
                if outline in self._outlines:
                    await turn.aclose()
            yield

    def _outline(self, adapter: Adapter) -> bytes | None:
        """A LoRA's values were finite when it was stored, and only float16 has a much smaller
        range. So elsewhere one check stands for all LoRAs of the same config and shapes.
        """
        if adapter.kind is Kind.LORA and self._checker.base.dtype != torch.float16:
            with suppress(OSError):
                return self._store.outline(adapter.digest)
        return None

    async def load(self, adapter: Adapter) -> None:
        """What the workers read is what was verified. Otherwise the files are verified again."""
        digest = adapter.digest
        with self._store.hold(digest):
            verified = self._verified.pop(digest, _Verified(()))
            for _ in range(_LOAD_ATTEMPTS):
                # A sleep may last for hours, and a disk's own faults change no stamp.
                if self._workers.awake.is_set() and await self._try_load(adapter, verified):
                    return
                await self._workers.awake.wait()
                verified = _Verified(self._store.stamp(digest))
                await self._verify(adapter)
        raise UnavailableError("its files in the store keep changing; try again shortly")

    async def _try_load(self, adapter: Adapter, verified: _Verified) -> bool:
        """False if the files have changed, or a packed copy failed. Then no worker holds it."""
        copy = verified.copy
        packed_file = copy.file if copy and not copy.is_new else None

        def is_unchanged() -> bool:
            if isinstance(adapter, InlinePrompt):
                return True
            now = stamp_of(packed_file) if packed_file else self._store.stamp(adapter.digest)
            return now == verified.stamp

        if not is_unchanged():
            return False
        try:
            await self._workers.load(adapter, copy)
            if not (is_right := is_unchanged()):
                await self._workers.unload(adapter)
            if self.packed and copy and copy.is_new:
                await asyncio.to_thread(self.packed.keep, copy)
        except Exception as error:  # vLLM passes a worker's error on as a plain Exception.
            if packed_file or not is_unchanged():
                return False
            raise UnavailableError("a worker could not load it; see the server's log") from error
        return is_right

    async def unload(self, adapter: Adapter) -> None:
        await self._workers.unload(adapter)
