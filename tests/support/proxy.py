"""A reverse proxy on loopback that serves a server under a path prefix, and can be cut off."""

import socket
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

PREFIX = "/llm/team-a"


class Proxy(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}{PREFIX}"
        self.target, self.lines, self.is_down = ("127.0.0.1", port), [], False
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def cut(self):
        """To a browser, this is a server that was killed."""
        self.is_down = True
        for line in self.lines:
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *_):
        self.cut()
        self.shutdown()
        self.server_close()


class _Handler(BaseRequestHandler):
    """One request for each connection."""

    def handle(self):
        self.server.lines.append(self.request)
        with suppress(OSError), socket.create_connection(self.server.target) as upstream:
            first, found, rest = self.request.recv(2**16).partition(f" {PREFIX}/".encode())
            if found and b" " not in first and not self.server.is_down:
                rest = rest.replace(b"Connection: keep-alive", b"Connection: close", 1)
                upstream.sendall(first + b" /" + rest)
                threading.Thread(target=_pass, args=(self.request, upstream), daemon=True).start()
                _pass(upstream, self.request)


def _pass(source, target):
    with suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
