"""As much of the Hugging Face hub's API as reading a data set needs, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import fsspec
import pytest

REPO = "hf://datasets/tests/data"


class HubServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.head = {}, None

    def push(self, files):
        """A new commit on main, with these names and contents."""
        blobs = {name: (hashlib.sha1(data).hexdigest(), data) for name, data in files.items()}
        self.head = hashlib.sha1(repr([blob for blob, _ in blobs.values()]).encode()).hexdigest()
        self.commits[self.head] = blobs

    @contextlib.contextmanager
    def running(self, endpoint=None):
        """Serve, with this process's hf:// URLs leading to `endpoint`, or else straight here."""
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        with self, pytest.MonkeyPatch.context() as patch:
            patch.setitem(
                fsspec.config.conf, "hf", {"endpoint": endpoint or self.url, "token": False}
            )
            patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
            patch.setenv("no_proxy", "127.0.0.1")
            try:
                yield self
            finally:
                self.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        asked = re.fullmatch(r"(?:/api)?/datasets/tests/data(?:/(\w+)/(\w+)/?(.*))?", path)
        kind, revision, name = asked.groups() if asked else (None, "absent", None)
        commit = self.server.head if revision in (None, "main") else revision
        files = self.server.commits.get(commit)
        if files is None or (name and name not in files):
            self._answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        elif kind == "resolve":
            content = files[name][1]
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                content = content[int(span[1]) : int(span[2]) + 1]
            self._answer(206 if span else 200, content)
        elif kind == "tree":
            entries = [
                {"type": "file", "path": each, "oid": blob, "size": len(content)}
                for each, (blob, content) in files.items()
            ]
            self._answer(200, json.dumps(entries).encode())
        else:
            self._answer(200, json.dumps({"id": "tests/data", "sha": commit}).encode())

    def _answer(self, status, content, headers=None):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)
