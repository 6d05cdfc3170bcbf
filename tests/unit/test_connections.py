"""In a pool that threads share, httpx may close a connection that another thread has just taken."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from adapter_server.bench.load import run_load
from adapter_server.client.api import Connection
from tests.support.connections import PoolPerThread


class PortEcho(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        body = b'{"error": {"message": "%d"}}' % self.client_address[1]
        self.send_response(400)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), PortEcho) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_each_thread_of_a_test_keeps_a_connection_of_its_own(url):
    with httpx.Client(transport=PoolPerThread()) as http, ThreadPoolExecutor(1) as pool:
        ours = http.post(url).text
        theirs = pool.submit(http.post, url).result().text
        assert theirs != ours == http.post(url).text


def test_no_two_requests_of_a_load_use_one_pool_at_once(url, monkeypatch):
    together, pools, handle = threading.Barrier(3), set(), httpx.HTTPTransport.handle_request

    def handle_together(pool, request):
        pools.add(pool)
        together.wait(10)
        return handle(pool, request)

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handle_together)
    result = run_load(Connection(url, None, "--key"), [{}] * 6, 3)
    assert len(pools) == 3 and list(result.failures.values()) == [2, 2, 2]
