"""Carries a request's adapters through vLLM's routes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from adapter_server.bridge.frontend.generation.errors import as_vllm_errors
from adapter_server.http.context import current_context
from adapter_server.serving.lease import Lease


@dataclass(frozen=True)
class Ticket:
    """Travels where vLLM's routes pass a `LoRARequest`. They name the reply after `lora_name`."""

    lora_name: str
    lease: Lease


class Tickets(Mapping[str, Ticket]):
    """vLLM looks `model` up in its table of LoRAs. This takes that table's place.

    Only the base model without a `soft_prompt` is absent from it. Anything else gives a ticket or
    raises the reason, so that no route can fall back to the base model.
    """

    def __init__(self, base_name: str) -> None:
        self._base_name = base_name

    def __getitem__(self, model: str) -> Ticket:
        with as_vllm_errors():
            lease = current_context.get().lease_on(model)
        if not lease.selection.adapters:
            raise KeyError(model)
        return Ticket(model or self._base_name, lease)

    # Empty, because vLLM iterates only to give a base request the LoRA that is named after a
    # type of content part, such as "text" or "image".
    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0
