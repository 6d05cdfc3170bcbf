"""Makes the one record of a finished request, and gives it to all that count requests."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from adapter_commons.identity.callers import Caller
from adapter_server.serving.records import Account, FinishedRequest
from adapter_server.tenants.ledger import Ledger

logger = logging.getLogger(__name__)


class Accounts:
    def __init__(self, ledger: Ledger, *counts: Callable[[FinishedRequest], None]) -> None:
        """`counts` bring a request into the figures of its names and versions."""
        self._ledger, self._counts = ledger, counts
        self._open: Counter[Account] = Counter()

    def has_open(self) -> bool:
        return bool(self._open)

    def unsettled(self) -> list[Caller]:
        """The callers with requests that run, or whose counts are not in the catalog yet."""
        return [*filter(None, (account.billed_to for account in self._open)), *self._ledger.callers]

    @contextmanager
    def kept_open(self, account: Account) -> Iterator[None]:
        """The request has finished when the last of these blocks is left.

        Each run in the engine has a block too, since an aborted run ends after its reply does.
        """
        self._open[account] += 1
        try:
            yield
        finally:
            self._open[account] -= 1
            if not self._open[account]:
                del self._open[account]
                self._finish(account)

    def close(self) -> None:
        """Counts the requests that a stop of the server cuts off."""
        for account in self._open:
            self._finish(account)

    def _finish(self, account: Account) -> None:
        if not (request := account.close()):
            return
        if request.billed_to and request.runs:
            tokens = (request.prompt_tokens, request.completion_tokens)
            self._ledger.add(request.billed_to, request.model, 1, *tokens)
        for count in (*self._counts, *account.observers):
            count(request)
        if request.overflow:
            logger.warning("A request failed: %s", request.overflow.message)
