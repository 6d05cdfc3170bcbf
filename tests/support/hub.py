"""A stand-in for the Hugging Face Hub's file downloads, on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.downloads = []
        # Clear it to make downloads hang.
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def publish(self, repo, revision, folder, subfolder=""):
        commit = hashlib.sha1(f"{repo}{revision}".encode()).hexdigest()
        for file in folder.iterdir():
            for ref in (revision, commit):
                path = "/".join(filter(None, [repo, "resolve", ref, subfolder, file.name]))
                self.files[f"/{path}"] = (commit, file.read_bytes())

    def __exit__(self, *_):
        self.flowing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        commit, content = self.server.files.get(self.path, (None, b""))
        self.send_response(200 if commit else 404)
        if commit:
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
        else:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.server.downloads.append(self.path)
        self.server.flowing.wait(60)
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass
