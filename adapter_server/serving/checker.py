"""Checks an adapter against this engine."""

from adapter_commons.admission.limits import Limits
from adapter_commons.errors import RefusalError
from adapter_commons.identity.adapter import Adapter
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.canonical import CanonicalAdapter
from adapter_server.kinds import check_fit, check_room, wanted_shapes
from adapter_server.serving.base_weights import BaseWeights
from adapter_server.serving.workers import Workers


class Checker:
    """Everything that can fail does so here: an exception in a step kills the engine."""

    def __init__(
        self, base: BaseModel, weights: BaseWeights, limits: Limits, workers: Workers
    ) -> None:
        self.base, self.weights = base, weights
        self.limits = limits
        self._workers = workers

    def check_stored(self, adapter: Adapter) -> None:
        """Raises unless it suits the engine's flags and weights. It reads no file."""
        self.weights.check(adapter)
        check_room(adapter, self.limits)

    def misfit(self, adapter: Adapter) -> str | None:
        """Why `check_stored` would raise."""
        try:
            self.check_stored(adapter)
        except RefusalError as error:
            return str(error)
        return None

    async def check(self, canonical: CanonicalAdapter) -> None:
        modules = list(wanted_shapes(canonical, self.base, self.limits))
        offered = await self._workers.adaptable_shapes(modules) if modules else {}
        check_fit(canonical, self.base, self.limits, offered)
