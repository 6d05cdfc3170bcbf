"""Counts a score for the versions that wrote a reply."""

import time

from adapter_commons.catalog.figures import KEPT_MINUTES, Figures
from adapter_commons.errors import NotFoundError
from adapter_commons.identity.callers import Caller
from adapter_server.catalog_copy.registry import Registry
from adapter_server.releases.changes import Changes
from adapter_server.replies import Feedback
from adapter_server.serving.canaries import cell_of, minute_of
from adapter_server.serving.lease import Lease
from adapter_server.serving.receipts import Receipts


class Ratings:
    def __init__(self, figures: Figures, changes: Changes, registry: Registry) -> None:
        self._figures, self._changes, self._registry = figures, changes, registry
        self._receipts = Receipts(figures.reply_secret())

    def reply_id(self, start: str, lease: Lease) -> str:
        """`start`, and a receipt if the reply can get feedback."""
        # No tenant may sway the rollout of a shared name.
        closed = self._registry.shared if lease.caller.key else ()
        stored = (v for v in lease.versions if v.number and v.name not in closed)
        account = lease.account
        cells = [cell_of(version, account.draw, account.arrived_at) for version in stored]
        return f"{start}-{self._receipts.write(cells, lease.tenant)}" if cells else start

    async def rate(self, id: str, score: float, caller: Caller) -> Feedback:
        if not (found := self._receipts.read(id, caller.prefix)):
            raise NotFoundError(
                "no stored adapter has written a reply with that id for this tenant; send the "
                "whole `id` of a reply, with a key of the tenant that asked for it. A shared "
                "adapter takes no tenant's feedback"
            )
        (reply, cells), now = found, minute_of(time.time())
        if now - cells[0].minute > KEPT_MINUTES:
            raise NotFoundError("that reply is over a week old, and takes no more feedback")
        is_new = await self._changes.in_catalog(
            self._figures.rate, reply, cells, score, now, tenant=caller.prefix
        )
        model = "+".join(f"{cell.name}@{cell.version}" for cell in cells)
        return Feedback(id=id, score=score, model=model, is_new=is_new)
