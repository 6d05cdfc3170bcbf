"""Finds out which weights the engine has loaded, and says if they are new to the store."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from adapter_commons.catalog.starts import Starts
from adapter_commons.errors import StartupError
from adapter_commons.identity.adapter import UNKNOWN
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_commons.identity.weights import (
    INDEX,
    LAYOUTS,
    Weights,
    measure_weights,
    stamp_weights,
)
from adapter_server.serving.base_weights import BaseWeights

logger = logging.getLogger(__name__)


class WeightsAtStart:
    def __init__(self, checkpoint: Checkpoint, commit: str | None) -> None:
        """Make it before the engine starts. `commit` is that of a Hub model, if it is known."""
        self._checkpoint, self._commit = checkpoint, commit
        self._folder = Path(checkpoint.source)
        # A folder is read while the engine loads it. A Hub model may not be here before then.
        self._early: asyncio.Future[Weights] | None = None
        if self._folder.is_dir():
            loop = asyncio.get_running_loop()
            self._early = loop.run_in_executor(None, measure_weights, self._folder)

    async def loaded(self, starts: Starts) -> BaseWeights:
        """Call it once the engine has started."""
        weights = await (self._early or asyncio.to_thread(self._of_hub_model))
        if self._early and weights.stamps and weights.stamps != stamp_weights(self._folder):
            raise StartupError(
                f"the weights in {self._folder} changed while the engine loaded them; start again "
                "once they are complete"
            )
        weights = replace(weights, is_quantised_on_load=self._checkpoint.is_quantised_on_load)
        last = await asyncio.to_thread(starts.record, weights.in_engine)
        if last not in (None, weights.in_engine):
            logger.warning(
                "The base model has changed: its weights are %.12s, and the last start on this "
                "store had %.12s. Adapters that were computed from other weights are converted "
                "again if a flag or the watched folder gives them, and are refused otherwise",
                *(weights.in_engine, last),
            )
        return BaseWeights(weights, await asyncio.to_thread(starts.first))

    def _of_hub_model(self) -> Weights:
        """It downloads nothing. Without safetensors files, the commit stands for the weights."""
        model, revision = self._checkpoint, self._commit or self._checkpoint.revision
        for name in (layout + ending for layout in LAYOUTS for ending in (INDEX, "")):
            with suppress(ValueError):  # The source is no Hub id, such as a bucket's URL.
                file = try_to_load_from_cache(model.source, name, model.cache_dir, revision)
                if isinstance(file, str) and (found := measure_weights(Path(file).parent)).stamps:
                    return found
        return Weights(self._commit or UNKNOWN)
