"""A small Hugging Face Hub on loopback, for the real client to speak to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
from huggingface_hub import constants

_INFO = re.compile(r"/api/models/(\w+/\w+)(?:/revision/([^?]+))?(?:\?.*)?")
_TREE = re.compile(r"/api/models/(\w+/\w+)/tree/(\w+).*")
_FILE = re.compile(r"/(\w+/\w+)/resolve/(\w+)/(.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # By repository and revision: the commit's hash, and its files.
        self.requests = []
        self.gated = self.down = False
        self.after_listing = lambda: None

    def push(self, name, folder):
        paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(repr(list(files)).encode() + b"".join(files.values())).hexdigest()
        self.commits[name, "main"] = self.commits[name, commit] = commit, files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if self.path.startswith(("/api/models/", "/acme/")):  # The client has errands of its own.
            hub.requests.append(self.path)
        if hub.down:
            return None  # It hangs up.
        match = _TREE.fullmatch(self.path) or _INFO.fullmatch(self.path)
        match = match or _FILE.fullmatch(self.path)
        if not match or (match[1], "main") not in hub.commits:
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        if (match[1], match[2] or "main") not in hub.commits:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.commits[match[1], match[2] or "main"]
        if match.re is _INFO:
            siblings = [{"rfilename": name} for name in files]
            info = {"id": match[1], "sha": commit, "gated": hub.gated, "siblings": siblings}
            hub.after_listing()
            return self._answer(200, {}, json.dumps(info).encode())
        if match.re is _TREE:
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files]
            return self._answer(200, {}, json.dumps(tree).encode())
        if hub.gated and not self.headers["Authorization"]:
            return self._answer(401, {"X-Error-Code": "GatedRepo"})
        if (body := files.get(match[3])) is None:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self._answer(
            200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body
        )

    do_HEAD = do_GET

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(monkeypatch, cache):
    """This process and its children take it for the Hub, with no token and an empty cache."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        settings = {"HF_HUB_CACHE": str(cache), "HF_TOKEN_PATH": str(cache / "token")}
        for name, value in (settings | {"HF_ENDPOINT": hub.url}).items():
            monkeypatch.setenv(name, value)
        settings |= {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        for name, value in (settings | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        for name in "HF_TOKEN", "HF_HUB_OFFLINE":
            monkeypatch.delenv(name, raising=False)
        try:
            yield hub
        finally:
            hub.shutdown()
