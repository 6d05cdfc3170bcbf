"""A stand-in for the Hugging Face Hub's listings and file downloads, on loopback."""

import hashlib
import json
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

# Faults beside `Reply`: the connection closes with no reply, or halfway through the body.
DROP, CUT = "drop", "cut"
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<ref>[^/]+)/(?P<name>.+)")
_API = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(/(?P<what>revision|tree)/(?P<ref>[^/]+))?")


@dataclass(frozen=True)
class Reply:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # By repository and revision: the commit, and the content of each file.
        self.repos = defaultdict(dict)
        self.downloads = []
        # The method and the `Range` header of each request.
        self.requests = []
        # By method, what the next requests get. None lets one through.
        self.faults = {"HEAD": iter(()), "GET": iter(())}
        # Clear it to make downloads hang.
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def publish(self, repo, revision, folder, subfolder=""):
        """Returns the commit."""
        files = {
            "/".join(filter(None, [subfolder, str(file.relative_to(folder))])): file.read_bytes()
            for file in sorted(folder.rglob("*"))
            if file.is_file()
        }
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.repos[repo][revision] = self.repos[repo][commit] = (commit, files)
        return commit

    def fail(self, method, faults):
        self.faults[method] = iter(faults)

    def __exit__(self, *_):
        self.flowing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.command, self.headers["Range"]))
        fault = next(self.server.faults[self.command], None)
        if fault == DROP:
            return
        reply = fault if isinstance(fault, Reply) else self._reply()
        self.send_response(reply.status)
        for name, value in {**reply.headers, "Content-Length": len(reply.body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(reply.body[: len(reply.body) // 2] if fault == CUT else reply.body)

    def do_GET(self):
        self.server.downloads.append(self.path)
        self.server.flowing.wait(60)
        self.do_HEAD()

    def _reply(self):
        path = urlsplit(self.path).path
        asked = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not asked or asked["repo"] not in self.server.repos:
            return Reply(401, {"X-Error-Code": "RepoNotFound"})
        if not (found := self.server.repos[asked["repo"]].get(unquote(asked["ref"] or "main"))):
            return Reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = found
        if asked.re is _FILE:
            return self._file(commit, files.get(asked["name"]))
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        body = tree if asked["what"] == "tree" else {"id": asked["repo"], "sha": commit}
        return Reply(200, body=json.dumps(body).encode())

    def _file(self, commit, content):
        headers = {"X-Repo-Commit": commit}
        if content is None:
            return Reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = hashlib.sha256(content).hexdigest()
        if not self.headers["Range"]:
            return Reply(200, headers, content)
        start = int(re.search(r"\d+", self.headers["Range"])[0])
        headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        return Reply(206, headers, content[start:])

    def log_message(self, *_):
        pass
