"""`GET /v1/models`, and `GET /v1/models/{model}`, which OpenAI has and vLLM lacks."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.responses import StreamingResponse
from starlette.routing import Route
from vllm.entrypoints.openai.models.serving import ModelCard, ModelPermission

from adapter_commons.errors import RefusalError
from adapter_commons.identity.mixes import is_mix, terms_in, written
from adapter_server.bridge.frontend.generation.errors import as_vllm_errors
from adapter_server.bridge.frontend.generation.vocabulary import Vocabularies, Vocabulary
from adapter_server.catalog_copy.follower import Follower
from adapter_server.http.context import current_caller
from adapter_server.proof.verdict import Outcome, Verdict
from adapter_server.serving.leasing import Leasing

_CARDS_AT_ONCE = 250


def describe_models_with(
    leasing: Leasing, follower: Follower, vocabularies: Vocabularies, proof: Verdict, app: FastAPI
) -> None:
    """The base model's cards come from the handler that `init_app_state` left in the state."""
    models, base = app.state.openai_serving_models, leasing.base
    plain_listing, permission = models.show_available_models, [ModelPermission()]

    async def base_listing() -> Any:
        listing = await plain_listing()
        for card in listing.data:
            card.root = card.id  # vLLM's is a path on the server.
            # `adapter-server verify` judges differences by these.
            card.dtype = str(base.dtype).removeprefix("torch.")
            card.quantization = models.model_config.quantization
            card.embedding_width = base.embedding_width
            card.is_proved = proof.outcome is Outcome.EXACT
            card.not_compared = list(proof.left_out) if card.is_proved else [proof.cause]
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

    async def list_models(_: Request | None = None) -> Response:
        await follower.try_sync()
        cards = (await base_listing()).data
        return StreamingResponse(listing_in_parts(cards), media_type="application/json")

    async def listing_in_parts(base_cards: list[Any]) -> AsyncIterator[bytes]:
        """A large catalog would hold the event loop for seconds."""
        opening = {"object": "list", "data": [card.model_dump() for card in base_cards]}
        yield msgspec.json.encode(opening).removesuffix(b"]}")
        names = follower.registry.usable_by(current_caller())
        entries = follower.registry.entries
        shared = adapter_card("", 0, base_cards[0].created).model_dump()

        def card(name: str) -> dict[str, Any]:
            context = base.max_model_len - entries[name].shown.adapter.virtual_tokens
            return {**shared, "id": name, "root": name, "max_model_len": context}

        for first in range(0, len(names), _CARDS_AT_ONCE):
            part = names[first : first + _CARDS_AT_ONCE]
            if cards := [card(name) for name in part if name in entries and entries[name].current]:
                yield b"," + msgspec.json.encode(cards)[1:-1]
            await asyncio.sleep(0)
        yield b"]}"

    def pin(part: str) -> str:
        """A name in a split is described by its current version."""
        entry = follower.registry.entries.get(part)
        return str(entry.current) if entry and entry.release.traffic else part

    def pinned(model: str) -> str:
        if not is_mix(model):
            return "+".join(map(pin, model.split("+", 2)))
        terms = ((pin(part), weight) for part, weight in terms_in(model))
        return "+".join(part if w is None else f"{written(w)}*{part}" for part, w in terms)

    @app.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> Any:
        """Describe anything that a request's `model` may be."""
        if not model:  # `/v1/models/`
            return await list_models()
        await leasing.catch_up(model, caller := current_caller())
        cards = (await base_listing()).data
        if leasing.is_base(model):
            return _with_tokens(next(c for c in cards if c.id == model), vocabularies.base)
        with as_vllm_errors(), leasing.lease(pinned(model), caller=caller) as lease:
            card = adapter_card(model, lease.selection.virtual_tokens, cards[0].created)
            # For `adapter-server verify`. A merge has no source whose digest could match.
            parts = lease.selection.adapters
            card.digests = [] if any(a.made_from for a in parts) else [a.digest for a in parts]
            card.versions = str(lease)
            card.classes = msgspec.to_builtins(lease.selection.classes)
            pooling = lease.selection.pooling
            card.pooling = pooling and pooling.mode.value
            card.normalize = pooling and pooling.normalizes
            card.similarity = pooling and pooling.similarity
            card.prompt_names = lease.selection.framing and lease.selection.framing.prompt_names
            # If its tokenizer cannot be loaded, its requests say why.
            with suppress(RefusalError):
                await vocabularies.attach(lease)
                _with_tokens(card, own := vocabularies.of(lease))
                # `verify` then sends an image too.
                card.encodes_images = bool(
                    any(part.has_tower for part in parts)
                    and own.model_config.multimodal_config
                    and not any(part.is_text_only or part.virtual_tokens for part in parts)
                    and not base.why_no_tower
                )
            return card

    # In front of vLLM's route, which stays for the OpenAPI schema.
    app.router.routes.insert(0, Route("/v1/models", list_models))


def _with_tokens(card: Any, own: Vocabulary) -> Any:
    """`adapter-server compare` needs these to make a text's tokens as TRL does."""
    for name in ("bos_token", "eos_token"):
        setattr(card, name, getattr(own.renderer.tokenizer, name, None))
    return card
