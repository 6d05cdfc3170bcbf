"""Observes vLLM's LoRA slots, in the worker process."""

from typing import Any

from adapter_commons.lru import SlotReport


class LoraSlots:
    """`manager` is a `LoRAModelManager`."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._activate = manager.activate_adapter
        manager.activate_adapter = self._activate_and_count
        self._digests: dict[int, str] = {}
        self._unused: set[int] = set()
        self._hits = self._misses = self._evictions = 0

    def note_load(self, request: Any) -> None:
        """Call it before vLLM loads a `LoRARequest`, which also gives it a slot."""
        self._digests[request.lora_int_id] = request.lora_name
        self._unused.add(request.lora_int_id)

    def note_unload(self, lora_id: int) -> str:
        """Returns its digest."""
        self._unused.discard(lora_id)
        return self._digests.pop(lora_id, "")

    def track(self, step: Any) -> None:
        """A new request is a hit if its LoRA has a slot, unless it was just loaded for it."""
        for request in step.scheduled_new_reqs:
            if request.lora_request:
                lora_id = request.lora_request.lora_int_id
                self._hits += lora_id in self._ids and lora_id not in self._unused
                self._unused.discard(lora_id)

    def report(self) -> SlotReport:
        digests = [self._digests[lora_id] for lora_id in self._ids if lora_id in self._digests]
        return SlotReport(digests, self._hits, self._misses, self._evictions)

    @property
    def _ids(self) -> list[int | None]:
        ids: list[int | None] = self._manager.lora_index_to_id
        return ids

    def _activate_and_count(self, lora_id: int) -> bool:
        was_full = None not in self._ids
        refilled: bool = self._activate(lora_id)
        # vLLM's warm-up activates dummy LoRAs, which have no digest.
        if refilled and lora_id in self._digests:
            self._misses += 1
            self._evictions += was_full
        return refilled
