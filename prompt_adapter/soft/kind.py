"""The kind `soft_prompt`."""

from argparse import Namespace
from collections.abc import Mapping, Sequence

from adapter_commons.admission.limits import Room
from adapter_commons.errors import AdapterError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.base_model import BaseModel
from adapter_commons.kind import AdapterKind, Claim, Machine, Probe, Sized
from adapter_commons.worker.holder import Site, Tensors
from prompt_adapter.rows import ROWS_KEY
from prompt_adapter.soft.overlay import Overlay
from prompt_adapter.soft.reader import PEFT_TYPES, read_soft_prompt

_DEFAULT_TOKENS = 256


def _embeddings(site: Site, tokens: list[int], _: list[int]) -> Tensors:
    return {ROWS_KEY: site.embed(tokens)}


class SoftPrompts(AdapterKind):
    name = Kind.SOFT_PROMPT
    readers = dict.fromkeys(PEFT_TYPES, read_soft_prompt)
    probes = (Probe("a soft prompt made of real tokens", Claim.STANDS_FOR_TOKENS, _embeddings),)

    def size(
        self, flags: Namespace, base: BaseModel, machine: Machine, adapters: Sequence[Sized]
    ) -> Room:
        """A soft prompt needs its slot only during a copy, so all that are loaded may run."""
        longest = max([_DEFAULT_TOKENS, *(adapter.virtual_tokens for adapter in adapters)])
        loaded = flags.max_cpu_prompt_adapters
        tokens = flags.max_prompt_adapter_tokens or longest
        return Room(flags.max_prompt_adapters, tokens, loaded, loaded)

    def check_room(self, adapter: Sized, room: Room) -> None:
        if (tokens := adapter.virtual_tokens) > room.slot_size:
            raise AdapterError(
                f"it has {tokens} virtual tokens but slots hold {room.slot_size}; restart with "
                f"--max-prompt-adapter-tokens {tokens}"
            )

    def missing_flags(self, adapter: Sized, room: Room) -> Mapping[str, object]:
        tokens = adapter.virtual_tokens
        return {f"--max-prompt-adapter-tokens {tokens}": tokens > room.slot_size}

    def hold(self, site: Site, slots: int, slot_size: int) -> Overlay:
        from prompt_adapter.soft.slots import SoftPromptSlots  # It imports vLLM.

        with site.device:
            return Overlay(SoftPromptSlots(slots, slot_size, site.width, site.dtype).by_slot())
