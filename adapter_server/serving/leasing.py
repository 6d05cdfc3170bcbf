"""Turns a request's `model` into a lease on the versions that it stands for."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from adapter_commons.catalog.records import Version
from adapter_commons.catalog.tallies import group_of
from adapter_commons.errors import NotFoundError, RefusalError, RequestError, naming_adapter, quote
from adapter_commons.identity.adapter import InlinePrompt, Selection
from adapter_commons.identity.callers import ANONYMOUS, Caller
from adapter_commons.identity.names import MAX_NAME_LENGTH
from adapter_commons.store.files import Store
from adapter_server.catalog_copy.follower import Follower
from adapter_server.serving.accounts import Accounts
from adapter_server.serving.checker import Checker
from adapter_server.serving.lease import Lease
from adapter_server.serving.records import Account, Draw, Fault
from adapter_server.serving.residency import Residency
from adapter_server.serving.stats import Stats
from prompt_adapter.soft.inline import inline_prompt


class Leasing:
    def __init__(
        self,
        store: Store,
        checker: Checker,
        residency: Residency,
        follower: Follower,
        stats: Stats,
        accounts: Accounts,
    ) -> None:
        self.base, self.limits, self.accounts = checker.base, checker.limits, accounts
        self._store, self._checker, self._stats = store, checker, stats
        self._residency, self._follower, self.registry = residency, follower, follower.registry

    def lease(
        self,
        model: str | None,
        inline: InlinePrompt | None = None,
        *,
        caller: Caller = ANONYMOUS,
        user: str | None = None,
        account: Account | None = None,
    ) -> AbstractContextManager[Lease]:
        """In a split, requests with the same `user` get the same version.

        The lease counts as a request only within `counting`. A refusal counts if it has `account`.
        """
        try:
            versions = self._resolve(model, caller, user)
        except NotFoundError:
            self._follower.check_is_current()
            raise
        own = account or Account()
        if splits := self.registry.splits_of(model or "") if versions else {}:
            own.draw = Draw(splits, group_of(user))
        shared = (self._residency, self._stats, own)
        try:
            self._check(model, versions)
            return Lease(versions, inline, *shared, caller, model or "").held(self._store)
        except RefusalError as error:
            if account:
                self.count_refusal(account, versions, error)
            raise

    def count_refusal(
        self, account: Account, versions: tuple[Version, ...], error: RefusalError
    ) -> None:
        """Of a request that gets no lease on those versions."""
        with self._counting(account, tuple(dict.fromkeys(versions))):
            account.fail(Fault.MISTAKE if isinstance(error, RequestError) else Fault.FAILURE)

    def counting(self, lease: Lease) -> AbstractContextManager[None]:
        """Counts the lease as one request of each of its names, active until the block is left."""
        self.note_arrival(lease)
        return self._counting(lease.account, lease.versions)

    def note_arrival(self, lease: Lease) -> None:
        """From now on, other tenants leave a share of the server to the lease's tenant."""
        self._residency.active_tenants.note(lease.tenant)

    @contextmanager
    def _counting(self, account: Account, versions: tuple[Version, ...]) -> Iterator[None]:
        account.versions = versions
        with self.accounts.kept_open(account), ExitStack() as stack:
            for version in versions:
                stack.enter_context(self._stats.active(version.name))
            yield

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
        return not model or model in self.base.served_names

    def inline_prompt(self, rows: object) -> InlinePrompt:
        return inline_prompt(rows, self.base, self.limits.soft_prompt_tokens)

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
        return self.registry.resolve(model, caller, user)
