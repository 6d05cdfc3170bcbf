"""Carries a request's adapters through vLLM's routes."""

from dataclasses import dataclass

from adapter_server.serving.lease import Lease


@dataclass(frozen=True)
class Ticket:
    """Travels where vLLM's routes pass a `LoRARequest`. They name the reply after `lora_name`."""

    lora_name: str
    lease: Lease
