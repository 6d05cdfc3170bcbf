"""Where a request's media may come from, and how large its images may be."""

import asyncio
import base64
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image
from vllm.connections import HTTPConnection
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import MediaConnector

from adapter_server.bridge.frontend.http.media import bound_media
from tests.support.contexts import as_request


def image_file(side, format="PNG"):
    Image.new("1", (side, side)).save(file := io.BytesIO(), format)
    return file.getvalue()


def as_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


@pytest.fixture
def site():
    """`/to/HOST` redirects to this server's image under that name."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            self.send_response(200 if self.path == "/image" else 302)
            elsewhere = f"http://{self.path.removeprefix('/to/')}:{server.server_port}/image"
            self.send_header("Location", "/loop" if self.path == "/loop" else elsewhere)
            self.end_headers()
            self.wfile.write(image_file(8))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["async", "blocking"])
def fetch(request, monkeypatch):
    """Loads the URLs as one request does, and returns the last."""
    monkeypatch.setenv("no_proxy", "*")
    bound_media()

    async def load(urls, kind, domains):
        media = MediaConnector(connection=HTTPConnection(), allowed_media_domains=domains)
        async with await media.connection.get_async_client():
            if request.param == "async":
                return [await getattr(media, f"fetch_{kind}_async")(url) for url in urls][-1]
            return [getattr(media, f"fetch_{kind}")(url) for url in urls][-1]

    def fetch(*urls, kind="image", domains=None):
        with as_request():
            return asyncio.run(load(urls, kind, domains))

    return fetch


@pytest.mark.parametrize("kind", ["image", "audio", "video"])
def test_no_address_is_fetched_by_default(fetch, site, kind):
    with pytest.raises(VLLMValidationError, match="--allowed-media-domains"):
        fetch(f"{site.url}/image", kind=kind)
    assert site.asked == []


def test_no_file_is_read_by_default(fetch, tmp_path):
    (file := tmp_path / "a.png").write_bytes(image_file(8))
    with pytest.raises(VLLMValidationError, match="send a data: URL"):
        fetch(file.as_uri())


def test_redirects_stay_among_the_listed_domains(fetch, site):
    with pytest.raises(VLLMValidationError, match="'localhost', to which the URL redirects"):
        fetch(f"{site.url}/to/localhost", domains=["127.0.0.1"])
    assert site.asked == ["/to/localhost"]
    assert fetch(f"{site.url}/to/127.0.0.1", domains=["127.0.0.1"]).size == (8, 8)
    with pytest.raises(VLLMValidationError, match="redirects more than"):
        fetch(f"{site.url}/loop", domains=["127.0.0.1"])


def test_the_pixels_of_a_request_are_bounded(fetch, monkeypatch):
    with pytest.raises(VLLMValidationError, match="pixels in all"):
        fetch(as_url(image_file(6000)))
    with pytest.raises(VLLMValidationError, match="send one of JPEG"):
        fetch(as_url(image_file(16, "ICO")))
    monkeypatch.setenv("VLLM_MAX_IMAGE_PIXELS", "100")
    assert fetch(as_url(image_file(8))).size == (8, 8)
    with pytest.raises(VLLMValidationError, match="more than 100 pixels"):
        fetch(*[as_url(image_file(8))] * 2)
