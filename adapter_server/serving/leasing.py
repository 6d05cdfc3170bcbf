"""Turns a request's `model` into a lease on the versions that it stands for."""

from contextlib import AbstractContextManager

from adapter_commons.catalog.records import Version
from adapter_commons.errors import NotFoundError, RefusalError, RequestError, naming_adapter, quote
from adapter_commons.identity.adapter import InlinePrompt, Selection
from adapter_commons.identity.callers import ANONYMOUS, Caller
from adapter_commons.identity.names import MAX_NAME_LENGTH
from adapter_commons.store.files import Store
from adapter_server.catalog_copy.follower import Follower
from adapter_server.serving.checker import Checker
from adapter_server.serving.lease import Lease
from adapter_server.serving.residency import Residency
from adapter_server.serving.usage import Usage
from prompt_adapter.soft.inline import inline_prompt


class Leasing:
    def __init__(
        self, store: Store, checker: Checker, residency: Residency, follower: Follower, usage: Usage
    ) -> None:
        self._checker = checker
        self._base, self._limits, self._store = checker.base, checker.limits, store
        self._residency, self._follower, self._usage = residency, follower, usage

    def lease(
        self,
        model: str | None,
        inline: InlinePrompt | None = None,
        *,
        counted: bool = True,
        caller: Caller = ANONYMOUS,
        user: str | None = None,
        counts_refusal: bool = False,
    ) -> AbstractContextManager[Lease]:
        """In a split, requests with the same `user` get the same version."""
        try:
            versions = self._resolve(model, caller, user)
        except NotFoundError:
            self._follower.check_in_touch()
            raise
        try:
            self._check(model, versions)
            lease = Lease(
                versions, inline, self._residency, self._usage, caller.prefix, model or ""
            )
        except RefusalError:
            for version in set(versions) if counts_refusal else ():
                self._usage.versions.record_refusal(version)
            raise
        return lease.held(self._store, counted)

    async def catch_up(self, model: str | None, caller: Caller = ANONYMOUS) -> None:
        """Before a `lease`: another replica may just have added what is unknown here."""
        try:
            is_known = Selection.of(v.adapter for v in self._resolve(model, caller, None))
        except RefusalError:
            is_known = None
        if not is_known:
            parts = (model or "").split("+", 2)
            await self._follower.try_poll(
                [part.partition("@")[0][: MAX_NAME_LENGTH + 1] for part in parts]
            )

    def is_base(self, model: str | None) -> bool:
        return not model or model in self._base.served_names

    def inline_prompt(self, rows: object) -> InlinePrompt:
        return inline_prompt(rows, self._base, self._limits.soft_prompt_tokens)

    def _check(self, model: str | None, versions: tuple[Version, ...]) -> None:
        if Selection.of(version.adapter for version in versions) is None:
            raise RequestError(
                f"{quote(model)} joins adapters of one kind; `+` joins one LoRA or embedding "
                "table and one soft prompt or prefix"
            )
        for version in versions:
            if not all(map(self._residency.is_here, version.adapter.stored)):
                self._follower.check_in_touch()
            with naming_adapter(version.name):
                self._checker.check_stored(version.adapter)

    def _resolve(self, model: str | None, caller: Caller, user: str | None) -> tuple[Version, ...]:
        if not model or self.is_base(model):
            return ()
        return self._follower.registry.resolve(model, caller, user)
