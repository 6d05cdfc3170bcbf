"""Says where an HTTP request's images, sounds and videos may come from, and bounds their decoding.

A caller from Python is the operator, and keeps vLLM's behaviour.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cache
from typing import Any
from urllib.parse import urljoin
from weakref import WeakKeyDictionary

from PIL import Image, UnidentifiedImageError
from urllib3.util import parse_url
from vllm import envs
from vllm.connections import HTTPConnection
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import connector, image

from adapter_commons.errors import quote
from adapter_server.bridge.contract import text as patches
from adapter_server.bridge.frontend.text.threads import TenantThreads
from adapter_server.http.context import Context, current_context, current_tenant
from adapter_server.tenants.semaphore import TenantSemaphore

# For all images of one request. Each takes four bytes.
_MAX_PIXELS, _PIXELS_VARIABLE = 2**25, "VLLM_MAX_IMAGE_PIXELS"
# Their headers give their true size. An icon, for one, can hold an image of any size.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_MEDIA_KEYS = ("image_url", "audio_url", "input_audio", "video_url")
# Held by a request from the decoding of its media until they are processed.
_decoding = TenantSemaphore(each=2)
_THREADS = 4
_MAX_REDIRECTS = 5
_TOO_MANY_REDIRECTS = (
    f"the media's URL redirects more than {_MAX_REDIRECTS} times; give its final address"
)
_REDIRECTS = (301, 302, 303, 307, 308)
# Set for a task or thread that is about to fetch for a request.
_domains: ContextVar[list[str]] = ContextVar("domains")
_pixels: WeakKeyDictionary[Context, int] = WeakKeyDictionary()


async def turn_to_decode(messages: Any) -> ExitStack:
    """Decoded media are far larger than a body, so a tenant's requests wait before they decode."""
    contents = (message.get("content") for message in messages if isinstance(message, dict))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    has_media = any(isinstance(part, dict) and part.keys() & _MEDIA_KEYS for part in parts)
    return await _decoding.take(current_tenant()) if has_media else ExitStack()


@cache
def bound_media() -> None:
    for patch, owner, wrapper in (
        (patches.MEDIA_DOMAINS, connector.MediaConnector, _only_listed_domains),
        (patches.MEDIA_FILES, connector.MediaConnector, _only_listed_folder),
        (patches.FETCH, HTTPConnection, _fetch),
        (patches.FETCH_ASYNC, HTTPConnection, _fetch_async),
        (patches.OPEN_IMAGE, image, _open_image),
    ):
        patch.around(owner)(_for_requests(wrapper))
    patches.MEDIA_THREADS.set(connector, TenantThreads("media", _THREADS, each=1))


def _for_requests(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    def choose(plain: Any, *args: Any, **kwargs: Any) -> Any:
        is_request = current_context.get(None)
        return wrapper(plain, *args, **kwargs) if is_request else plain(*args, **kwargs)

    return choose


def _only_listed_domains(_: Any, media: Any, url: Any) -> None:
    _domains.set(media.allowed_media_domains)
    _check_domain(url)


def _check_domain(url: Any, how: str = "") -> str:
    """Returns the URL as it was understood here, so that no other parser reads another host."""
    if url.scheme not in ("http", "https") or url.hostname not in _domains.get(()):
        raise VLLMValidationError(
            f"this server fetches no media from {quote(url.hostname)}{how}; send a data: URL, or "
            "have the operator list the domain with --allowed-media-domains"
        )
    return str(url.url)


def _only_listed_folder(load: Any, media: Any, *args: Any, **kwargs: Any) -> Any:
    if media.allowed_local_media_path is None:
        raise VLLMValidationError("this server reads no media from its files; send a data: URL")
    return load(media, *args, **kwargs)


def _fetch(get: Any, connection: Any, url: str, **options: Any) -> Any:
    for _ in range(_MAX_REDIRECTS + 1):
        response = get(connection, url, **options | {"allow_redirects": False})
        if response.status_code not in _REDIRECTS or not options.get("allow_redirects", True):
            return response
        response.close()
        url = _redirected(url, response)
    raise VLLMValidationError(_TOO_MANY_REDIRECTS)


async def _fetch_async(get: Any, connection: Any, url: str, **options: Any) -> Any:
    for _ in range(_MAX_REDIRECTS + 1):
        response = await (await get(connection, url, **options | {"allow_redirects": False}))
        if response.status not in _REDIRECTS or not options.get("allow_redirects", True):
            return response
        response.close()
        url = _redirected(url, response)
    raise VLLMValidationError(_TOO_MANY_REDIRECTS)


def _redirected(url: str, response: Any) -> str:
    target = parse_url(urljoin(url, response.headers.get("location", "")))
    return _check_domain(target, ", to which the URL redirects")


def _open_image(_: Any, file: Any) -> Image.Image:
    """Only the image's header is read here."""
    most = envs.VLLM_MAX_IMAGE_PIXELS if _PIXELS_VARIABLE in os.environ else _MAX_PIXELS
    too_large = VLLMValidationError(
        f"the request's images have more than {most} pixels in all; scale them down, or have the "
        f"operator raise {_PIXELS_VARIABLE}"
    )
    try:
        opened = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError as error:
        raise VLLMValidationError(
            f"an image cannot be read; send one of {', '.join(_FORMATS)}"
        ) from error
    except Image.DecompressionBombError as error:
        raise too_large from error
    context = current_context.get()
    _pixels[context] = _pixels.get(context, 0) + opened.width * opened.height
    if 0 < most < _pixels[context]:
        raise too_large
    return opened
