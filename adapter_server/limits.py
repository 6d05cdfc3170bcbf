"""The room that the server sets aside for adapters."""

from dataclasses import dataclass

from adapter_commons.adapter import Kind
from adapter_commons.errors import AdapterError
from lora_bridge.fit import check_rank
from prompt_adapter.soft_reader import check_fits_slot

# The key under which workers find the soft prompt slots' count and size, and the number of
# embedding tables, in vLLM's `additional_config`.
CONFIG_KEY = "adapter_server"
# The key under which our scheduler finds the class that it extends, or None for vLLM's default.
SCHEDULER_KEY = "adapter_server_scheduler"


@dataclass(frozen=True)
class Limits:
    slots: int
    slot_tokens: int
    host_prompts: int
    host_prefixes: int
    lora_slots: int
    lora_rank: int
    host_loras: int
    tables: int
    max_waiting: int
    max_adapter_bytes: int
    max_request_bytes: int
    max_activation_tokens: int
    max_activation_bytes: int
    # Why this engine has no LoRA, or no prefixes, with the remedy; None if it has.
    lora_off: str | None = None
    prefixes_off: str | None = None
    max_request_sequences: int = 16384

    def check(self, kind: Kind, virtual_tokens: int, rank: int) -> None:
        if kind is Kind.SOFT_PROMPT:
            check_fits_slot(virtual_tokens, self.slot_tokens)
        elif kind is Kind.EMBEDDING:
            if not self.tables:
                raise AdapterError(
                    "it replaces the embedding table (modules_to_save), and no room is set aside "
                    "for one; restart with --max-embedding-adapters 1 or more"
                )
        elif reason := self.prefixes_off if kind is Kind.PREFIX else self.lora_off:
            raise AdapterError(reason)
        else:
            check_rank(rank, self.lora_rank)
