"""What the server asks of the engine's workers. The bridge has the real ones."""

import asyncio
from typing import Protocol

from adapter_commons.identity.adapter import Adapter, Kind
from adapter_commons.identity.checkpoint import LinearShape
from adapter_commons.store.packed import PackedCopy
from adapter_commons.worker.device_slots import SlotReport


class Workers(Protocol):
    # Loads and unloads wait while this is clear.
    awake: asyncio.Event

    async def adaptable_shapes(self, modules: list[str]) -> dict[str, LinearShape]:
        """Of those `modules` that take a LoRA."""

    async def load(self, adapter: Adapter, copy: PackedCopy | None = None) -> None:
        """Into every worker, or into none. The caller stays within the kind's `Room.loaded`.

        A LoRA is read from its `copy`. A new one is written, if the LoRA can have one.
        """

    async def unload(self, adapter: Adapter) -> None:
        """The caller makes sure that no request uses it."""

    async def slot_reports(self) -> dict[Kind, SlotReport]: ...
