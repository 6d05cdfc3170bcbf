"""Makes vLLM's routes resolve `model` through the manager."""

from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any

from adapter_commons.errors import RequestError, quote
from adapter_server.generation.ticket import Ticket
from adapter_server.generation.vllm_errors import as_vllm_errors
from adapter_server.http.request_scope import has_soft_prompt, lease_for
from adapter_server.lifecycle.manager import AdapterManager


class Tickets(Mapping[str, Ticket]):
    """Stands in for `OpenAIServingModels.lora_requests`.

    Only the base model without a `soft_prompt` is absent from it. Anything else gives a ticket or
    raises the reason, so that no route can fall back to the base model.
    """

    def __init__(self, manager: AdapterManager) -> None:
        self._manager = manager

    def __getitem__(self, model: str) -> Ticket:
        if self._manager.is_base(model) and not has_soft_prompt():
            raise KeyError(model)
        with as_vllm_errors():
            return self._ticket(model)

    def _ticket(self, model: str) -> Ticket:
        model = model or self._manager.base.served_names[0]
        return Ticket(model, lease_for(model))

    # Empty, because vLLM iterates only to give a base request the LoRA that is named after a
    # type of content part, such as "text" or "image".
    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0


class _NoTickets(Tickets):
    def _ticket(self, model: str) -> Ticket:
        self._manager.registry.resolve(model)
        raise RequestError(f"this route cannot apply {quote(model)}; name the base model")


def resolve_models_with(manager: AdapterManager, state: Any) -> Tickets:
    """Change the handlers that `init_app_state` left in `state`."""
    models = state.openai_serving_models
    base_only = copy(models)
    base_only.lora_requests = _NoTickets(manager)
    state.serving_render.models = base_only

    tickets = models.lora_requests = Tickets(manager)
    return tickets
