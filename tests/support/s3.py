"""A stand-in for an S3 server that falters on request, on loopback. It has one bucket."""

import hashlib
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

# The connection closes with no reply, or halfway through the body.
DROP, CUT = "drop", "cut"
# Nothing comes at all, or nothing after half of the body.
HANG, STALL = "hang", "stall"
SLOW_DOWN, BROKEN, DENIED = (503, "SlowDown"), (500, "InternalError"), (403, "AccessDenied")


class FaultyS3(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects = {}
        # The method, the key and the `Range` header of each request.
        self.requests = []
        # What the next requests get: a fault, a function that returns one, or None.
        self.faults = iter(())
        self.closing = threading.Event()
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def fail(self, faults):
        self.faults = iter(faults)

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    # An upload waits for "100 Continue", which HTTP/1.0 lacks.
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.close_connection = True
        url = urlsplit(self.path)
        key = unquote(url.path).lstrip("/").partition("/")[2]
        sent = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.requests.append((self.command, key, self.headers["Range"]))
        fault = next(self.server.faults, None)
        fault = fault() if callable(fault) else fault
        if fault not in (DROP, HANG):
            status, headers, body = (
                _error(*fault) if isinstance(fault, tuple) else self._reply(key, url.query, sent)
            )
            self.send_response(status)
            for name, value in {
                **headers,
                "Content-Length": len(body),
                "Connection": "close",
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                with suppress(ConnectionError):
                    self.wfile.write(body[: len(body) // 2] if fault in (CUT, STALL) else body)
        if fault in (HANG, STALL):
            self.server.closing.wait(60)

    do_HEAD = do_PUT = do_DELETE = do_GET

    def _reply(self, key, query, sent):
        objects = self.server.objects
        if self.command == "PUT":
            objects[key] = sent
            return 200, {"ETag": _tag(sent)}, b""
        if self.command == "DELETE":
            objects.pop(key, None)
            return 204, {}, b""
        if not key:
            return 200, {}, self._listing(parse_qs(query).get("prefix", [""])[0])
        if key not in objects:
            return _error(404, "NoSuchKey")
        content, tag = objects[key], _tag(objects[key])
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            return 200, {"ETag": tag}, content
        start, last = int(span[1]), int(span[2] or len(content) - 1)
        headers = {"ETag": tag, "Content-Range": f"bytes {start}-{last}/{len(content)}"}
        return 206, headers, content[start : last + 1]

    def _listing(self, prefix):
        keys = [key for key in self.server.objects if key.startswith(prefix)]
        inner = {key: key.removeprefix(prefix).partition("/") for key in keys}
        files = "".join(
            f"<Contents><Key>{key}</Key><Size>{len(data)}</Size><ETag>{_tag(data)}</ETag></Contents>"
            for key, data in self.server.objects.items()
            if key in inner and not inner[key][1]
        )
        folders = "".join(
            f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>"
            for name in sorted({name for name, slash, _ in inner.values() if slash})
        )
        return f"<ListBucketResult>{files}{folders}</ListBucketResult>".encode()

    def log_message(self, *_):
        pass


def _tag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


def _error(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
