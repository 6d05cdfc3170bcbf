"""One request's claim on the versions that its `model` stood for when it arrived."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

from adapter_commons.errors import (
    BusyError,
    OverflowedError,
    RefusalError,
    RequestError,
    naming_adapter,
    quote,
    with_cause,
)
from adapter_commons.identity.adapter import Adapter, InlinePrompt, Selection
from adapter_commons.identity.callers import Caller
from adapter_commons.identity.mixes import Mix
from adapter_server.serving.choice import Choice
from adapter_server.serving.holds import Holds
from adapter_server.serving.records import Account, Fault, Overflow, Waits
from adapter_server.serving.residency import Residency
from adapter_server.serving.stats import Stats

OVERFLOW_REMEDY = (
    "use a checkpoint from before the training diverged or, on a float16 server, restart with "
    "--dtype bfloat16"
)
_BASE_REMEDY = "restart with --dtype bfloat16 or --dtype float32"
_RESERVATION_SECONDS = 1


class Lease:
    """Beam search and tool loops run the engine many times on one lease."""

    def __init__(
        self,
        choice: Choice,
        inline: InlinePrompt | None,
        residency: Residency,
        stats: Stats,
        account: Account,
        caller: Caller,
        model: str,
    ) -> None:
        """`model` is as the request wrote it."""
        versions = choice.versions
        self.versions, self.account, self.caller = versions, account, caller
        self.tenant, self._choice = caller.prefix, choice
        # Routers hear of these, and new weights would crowd out the names that they need.
        self._model = model if versions and not choice.weights else ""
        adapters = choice.adapters(caller)
        selection = Selection.of([*adapters, inline] if inline else adapters)
        if selection is None:
            raise RequestError(
                f"{quote(str(self))} has virtual tokens of its own; send a soft_prompt to the base "
                "model, a LoRA or an embedding table"
            )
        if not selection.generates and len(versions) + bool(inline) > 1:
            article, kind = ("a", "classifier") if selection.classes else ("an", "embedder")
            raise RequestError(f"{quote(str(self))} pairs {article} {kind}; name the {kind} alone")
        selection.check_one_tokenizer()
        selection.check_pair()
        self.selection = selection
        # With an activated LoRA: whether some prompt has invoked it, and whether some has not.
        self.activated: set[bool] = set()
        # The front end's own objects for its tokenizer and token ids, unless the base model's do.
        self.vocabulary: Any = None
        self._residency, self._stats = residency, stats
        self._was_admitted = False
        self._reserved: ExitStack | None = None
        # The seconds that it has waited in `reserve`.
        self._reserving_s = 0.0

    def __str__(self) -> str:
        """A `model` that asks for exactly these versions."""
        return str(self._choice)

    def selection_for(self, tokens: Sequence[int]) -> Selection:
        """What one of the request's prompts runs with."""
        selection = self.selection.for_prompt(tokens)
        if self.selection.invocation:
            self.activated.add(bool(selection.invocation))
        return selection

    def check_generates(self) -> None:
        if self.selection.classes:
            raise RequestError(
                f"{quote(str(self))} is a classifier, and generates no text; send it to "
                "POST /classify or /rerank, or to LLM.classify or LLM.score"
            )
        if self.selection.pooling:
            raise RequestError(
                f"{quote(str(self))} is an embedder, and generates no text; send it to "
                "POST /v1/embeddings, or to LLM.embed"
            )

    @property
    def who(self) -> str:
        """For a message."""
        return quote(str(self)) if self.versions else "the base model"

    @contextmanager
    def held(self, holds: Holds) -> Iterator["Lease"]:
        """Keeps the versions' files, whatever happens to their names."""
        with ExitStack() as stack:
            for version in self.versions:
                for part in version.adapter.stored:
                    stack.enter_context(holds.hold(part.digest))
            try:
                yield self
            finally:
                self._was_admitted = True
                self._cancel_reservation()

    async def tokenizer_folder(self, *, is_known: bool) -> Path | None:
        for part in self.selection.tokenizers:
            return await self.checked_folder(part, is_known=is_known)
        return None

    async def checked_folder(self, part: Adapter, *, is_known: bool = False) -> Path:
        """Its files are checked first, unless they are here and the caller has read them before."""
        with self.loading(part):
            return await self._residency.verifier.folder_of(part, is_known=is_known)

    async def reserve(self) -> None:
        """Get the first run's admission early, while a refusal can still be an HTTP status."""
        if not self._was_admitted:
            started = time.monotonic()
            self._reserved = await self._admit()
            self._reserving_s = time.monotonic() - started
            # A client that does not read a stream's first events keeps its run from starting.
            asyncio.get_running_loop().call_later(_RESERVATION_SECONDS, self._cancel_reservation)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[float]:
        """The workers hold the adapters throughout. Leave only once the engine has let go.

        It gives the seconds that the run has waited for them.
        """
        if not self.selection.adapters:
            yield 0
            return
        reserved, self._reserved, started = self._reserved, None, time.monotonic()
        with reserved or await self._admit():
            yield self._reserving_s + time.monotonic() - started

    def overflow(self, *, has_own_rows: bool) -> OverflowedError:
        """Records that a run overflowed, and returns the refusal.

        Rows or weights that came with the request may be the cause, so then no adapter is blamed.
        """
        has_own_rows |= isinstance(self.selection.prompt, InlinePrompt)
        is_amplified = any(abs(weight) > 1 for weight in self._choice.weights.values())
        remedy = OVERFLOW_REMEDY if self.versions else _BASE_REMEDY
        if has_own_rows:
            remedy = "send smaller values as soft_prompt or prompt_embeds"
        elif is_amplified:
            remedy = "use smaller weights"
        is_mistake = has_own_rows or is_amplified
        error = OverflowedError(
            f"{self.who} overflowed on this input, so it has no answer; {remedy}"
        )
        self.account.overflow = self.account.overflow or Overflow(str(error), not is_mistake)
        self.account.fail(Fault.MISTAKE if is_mistake else Fault.FAILURE)
        return error

    @contextmanager
    def loading(self, adapter: Adapter) -> Iterator[None]:
        """Puts the adapter's name on a failure, for the caller and for the log."""
        name = str(self) if isinstance(adapter, Mix) else self._name_of(adapter) or "soft_prompt"
        with naming_adapter(name):
            try:
                yield
            except RequestError:  # Such as a mix of too high a rank. No adapter has failed.
                raise
            except RefusalError as error:
                self.account.fail(Fault.FAILURE)
                self._stats.record_load_failure()
                self._residency.incidents.report(
                    f"Adapter {quote(name)} could not be loaded: {with_cause(error)}"
                )
                raise

    def _cancel_reservation(self) -> None:
        if self._reserved:
            self._reserved.close()
            self._reserved = None

    async def _admit(self) -> ExitStack:
        demand = self._residency.demand
        with demand.waiting(self._model), self._timed() as own, ExitStack() as waits:
            for name in () if self._was_admitted else {version.name for version in self.versions}:
                waits.enter_context(self._stats.waiting(name))
            places = await self._take_places(own)
        if self._model:
            demand.note(self._model, self.versions)
        else:
            demand.recency.note(self._choice.unmixed, has_run=True)
        return places

    @contextmanager
    def _timed(self) -> Iterator[Waits]:
        """All the time that the block does not put down to loads was a wait for a slot."""
        own, longest, started = Waits(), self.account.waits, time.monotonic()
        try:
            yield own
        except BusyError:
            self.account.fail(Fault.FAILURE)
            raise
        except asyncio.CancelledError:
            longest.was_given_up = True
            raise
        finally:
            if (took := time.monotonic() - started) > longest.slot_s + longest.load_s:
                longest.slot_s, longest.load_s = took - own.load_s, own.load_s

    async def _take_places(self, waits: Waits) -> ExitStack:
        for adapter in self._residency.to_download(self.selection):
            started = time.monotonic()
            with self.loading(adapter):
                await self._residency.verifier.download(adapter)
            waits.load_s += time.monotonic() - started
        # A request that has started is never turned away.
        if not self._was_admitted:
            self._residency.check_queue(self.selection, self.tenant)
        self._was_admitted = True
        with ExitStack() as stack:
            # Always in the same order of kinds, or two pairs could wait for each other.
            for adapter in self.selection.adapters:
                name = self._name_of(adapter)
                with self.loading(adapter):
                    use = await self._residency.use(adapter, self.tenant)
                stack.enter_context(use.place)
                waits.load_s += use.loading_seconds
                if name and use.load_seconds is not None:
                    self._stats.record_load(name, use.load_seconds)
            return stack.pop_all()

    def _name_of(self, adapter: Adapter) -> str | None:
        return next((v.name for v in self.versions if adapter in v.adapter.stored), None)
