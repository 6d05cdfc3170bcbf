"""`GET /v1/models`, and `GET /v1/models/{model}`, which OpenAI has and vLLM lacks."""

from typing import Any

from fastapi import FastAPI
from vllm.entrypoints.openai.models.serving import ModelCard, ModelPermission

from adapter_server.generation.vllm_errors import as_vllm_errors
from adapter_server.lifecycle.manager import AdapterManager


def describe_models_with(manager: AdapterManager, app: FastAPI) -> None:
    """Change the handler that `init_app_state` left in the application's state."""
    models, base = app.state.openai_serving_models, manager.base
    plain_listing, permission = models.show_available_models, [ModelPermission()]

    async def base_listing() -> Any:
        listing = await plain_listing()
        for card in listing.data:
            card.root = card.id  # vLLM's is a path on the server.
            # `adapter-server verify` judges differences by these.
            card.dtype = str(base.dtype).removeprefix("torch.")
            card.quantization = models.model_config.quantization
            card.embedding_width = base.embedding_width
        return listing

    def adapter_card(model: str, virtual_tokens: int, created: int) -> Any:
        return ModelCard.model_construct(
            id=model,
            root=model,
            parent=base.served_names[0],
            max_model_len=base.max_model_len - virtual_tokens,
            permission=permission,
            created=created,
        )

    async def list_models() -> Any:
        await manager.follower.try_sync()
        listing, entries = await base_listing(), manager.registry.entries
        listing.data.extend(
            adapter_card(
                name, entries[name].current.adapter.virtual_tokens, listing.data[0].created
            )
            for name in manager.registry.names
        )
        return listing

    @app.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> Any:
        """Describe anything that a request's `model` may be."""
        if not model:  # `/v1/models/`
            return await list_models()
        await manager.catch_up(model)
        cards = (await base_listing()).data
        if manager.is_base(model):
            return next(card for card in cards if card.id == model)
        with as_vllm_errors(), manager.lease(model, counted=False) as lease:
            return adapter_card(model, lease.selection.virtual_tokens, cards[0].created)

    models.show_available_models = list_models
