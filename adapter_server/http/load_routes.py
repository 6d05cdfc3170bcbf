"""The routes with which trainers and operators load LoRAs into vLLM."""

from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse

from adapter_commons.catalog.requests import Author
from adapter_commons.errors import ForbiddenError
from adapter_server.http.admin_bodies import LoadLoraBody, SourceBody, UnloadLoraBody
from adapter_server.http.routers import author_of, documented, own_router, parsed
from adapter_server.http.sources import Sources
from adapter_server.releases.changes import Adding, Changes
from adapter_server.releases.transients import Transients


def load_router(
    changes: Changes, transients: Transients, sources: Sources, *, is_transient: bool
) -> APIRouter:
    router = own_router("Adapters", prefix="")
    as_text: dict[str, Any] = {"response_class": PlainTextResponse}

    def author_for(request: Request, name: str) -> Author:
        author = author_of(request, name)
        if author.caller.key and not is_transient:
            raise ForbiddenError(
                "a train key changes nothing that is stored; restart with --transient-loads, or "
                "use the admin key"
            )
        return author

    async def load(request: Request, *, replaces: bool) -> tuple[str, list[int]]:
        """The name, and the versions that were pushed out."""
        body = await parsed(request, LoadLoraBody)
        name, adding = body.lora_name, Adding(author_for(request, body.lora_name))
        source = await sources.permitted(name, SourceBody(source=body.lora_path))
        if is_transient:
            await transients.load(name, source)
            return name, []
        replace = replaces or body.load_inplace
        entry = await changes.add(name, source, replace=replace, adding=adding)
        return name, [version.number for version in entry.dropped]

    @router.post("/v1/load_lora_adapter", openapi_extra=documented(LoadLoraBody), **as_text)
    async def load_lora_adapter(request: Request) -> str:
        """vLLM's route. A stored name that exists needs `load_inplace`."""
        name, dropped = await load(request, replaces=False)
        note = f" Dropped {', '.join(f'{name}@{n}' for n in dropped)}." if dropped else ""
        return f"Success: LoRA adapter '{name}' added successfully.{note}"

    @router.post("/load_lora_adapter", openapi_extra=documented(LoadLoraBody))
    async def load_in_place(request: Request) -> dict[str, str | list[int]]:
        """The route of prime-rl, which always replaces."""
        _, dropped = await load(request, replaces=True)
        return {"status": "ok", "dropped_versions": dropped} if dropped else {"status": "ok"}

    @router.post("/v1/unload_lora_adapter", openapi_extra=documented(UnloadLoraBody), **as_text)
    async def unload_lora_adapter(request: Request) -> str:
        """vLLM's route. Without `--transient-loads`, it hides the name and keeps its versions."""
        name = (await parsed(request, UnloadLoraBody)).lora_name
        author = author_for(request, name)
        if is_transient:
            transients.unload(name)
        else:
            await changes.unload(name, author)
        return f"Success: LoRA adapter '{name}' removed successfully."

    return router
