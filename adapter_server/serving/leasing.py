"""Turns a request's `model` into a lease on the versions that it stands for."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from adapter_commons.catalog.records import Version
from adapter_commons.catalog.tallies import group_of
from adapter_commons.errors import NotFoundError, RefusalError, RequestError, naming_adapter, quote
from adapter_commons.identity.adapter import InlinePrompt, Selection
from adapter_commons.identity.callers import ANONYMOUS, Caller
from adapter_commons.identity.mixes import MAX_MERGED, without_weights
from adapter_commons.identity.names import MAX_NAME_LENGTH
from adapter_commons.store.files import Store
from adapter_server.catalog_copy.follower import Follower
from adapter_server.serving.accounts import Accounts
from adapter_server.serving.checker import Checker
from adapter_server.serving.choice import Choice
from adapter_server.serving.holds import Holds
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
        self._holds, self._checker, self._stats = Holds(store), checker, stats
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
            choice = self._resolve(model, caller, user)
        except NotFoundError:
            self._follower.check_is_current()
            raise
        own = account or Account()
        if choice.splits:
            own.draw = Draw(choice.splits, group_of(user))
        try:
            _check_kinds(model, choice, caller)
            lease = Lease(choice, inline, self._residency, self._stats, own, caller, model or "")
            self._check(lease)
            return lease.held(self._holds)
        except RefusalError as error:
            if account:
                self.count_refusal(account, choice.versions, error)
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
            for name in {version.name for version in versions}:
                stack.enter_context(self._stats.active(name))
            yield

    async def catch_up(self, model: str | None, caller: Caller = ANONYMOUS) -> None:
        """Before a `lease`: another replica may just have added what is unknown here."""
        try:
            _check_kinds(model, self._resolve(model, caller, None), caller)
        except RefusalError:
            parts = without_weights(model or "").split("+", MAX_MERGED)
            await self._follower.try_poll(
                [part.partition("@")[0][: MAX_NAME_LENGTH + 1] for part in parts]
            )

    def is_base(self, model: str | None) -> bool:
        return not model or model in self.base.served_names

    def inline_prompt(self, rows: object) -> InlinePrompt:
        return inline_prompt(rows, self.base, self.limits.soft_prompt_tokens)

    def _check(self, lease: Lease) -> None:
        has_tokenizer_here = all(map(self._residency.is_here, lease.selection.tokenizers))
        if any(self._residency.to_download(lease.selection)) or not has_tokenizer_here:
            self._follower.check_in_touch()
        for version in lease.versions:
            with naming_adapter(version.name):
                self._checker.check_stored(version.adapter)

    def _resolve(self, model: str | None, caller: Caller, user: str | None) -> Choice:
        if not model or self.is_base(model):
            return Choice()
        return Choice.of(model, self.registry, caller, user)


def _check_kinds(model: str | None, choice: Choice, caller: Caller) -> None:
    if Selection.of(choice.adapters(caller)) is None:
        raise RequestError(
            f"{quote(model)} joins adapters of one kind; `+` joins one LoRA or embedding table "
            "and one soft prompt or prefix. To mix LoRAs, give weights, as in '1*a+0.5*b'"
        )
