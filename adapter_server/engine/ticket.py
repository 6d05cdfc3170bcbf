"""Carries a request's adapters through vLLM's routes."""

from dataclasses import dataclass

from adapter_commons.adapter import Selection


@dataclass(frozen=True)
class Ticket:
    """Travels where vLLM's routes pass a `LoRARequest`. They name the reply after `lora_name`."""

    lora_name: str
    selection: Selection
