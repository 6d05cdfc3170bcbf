"""Serves the console at `/ui`. Its files hold no data, so they need no key."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import RedirectResponse

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def console_router() -> APIRouter:
    router = APIRouter(prefix="/ui", include_in_schema=False)
    contents = {
        file.name: (file.read_bytes(), media_type)
        for file in files("adapter_server.console").iterdir()
        if (media_type := _TYPES.get(PurePath(file.name).suffix))
    }
    index = contents.pop("index.html")

    @router.get("")
    async def page() -> Response:
        return Response(index[0], headers=_HEADERS, media_type=index[1])

    # The page's links are relative, so that they hold behind a proxy that adds a prefix.
    @router.get("/")
    async def page_with_slash() -> Response:
        return RedirectResponse("../ui")

    @router.get("/{name}")
    async def file(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404, "the console has no such file; open /ui")
        content, media_type = contents[name]
        return Response(content, headers=_HEADERS, media_type=media_type)

    return router
