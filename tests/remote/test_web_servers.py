"""Inputs from web servers and from the Hugging Face hub, both on loopback."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from flaky_proxy import FlakyProxy
from hub_server import REPO, HubServer
from support import tiny_tokenizer

import tokenmill as tm
from tokenmill.core import remote
from tokenmill.readers.names import files_named

TEXTS = [np.random.default_rng(number).bytes(1000).hex() for number in range(1200)]
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()


def documents_built(source, folder):
    return len(tm.preprocess(source, folder / "c", tiny_tokenizer()).corpora[0])


class _Handler(BaseHTTPRequestHandler):
    """Serves the same lines in the manner that the path's first part names."""

    def do_HEAD(self):
        self.manner = self.path.split("/")[1]
        if self.manner.isdecimal():
            self.content = b""
            return self.send_error(int(self.manner))
        self.content, status = LINES, 200
        if self.manner == "ranges" and (span := self.headers.get("Range")):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            self.content, status = LINES[first : last + 1], 206
        self.send_response(status)
        if self.manner != "no-length":
            self.send_header("Content-Length", str(len(self.content)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.content)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def web():
    pytest.importorskip("aiohttp")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.handle_error = lambda *_: None  # A client that wanted a range hangs up.
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("manner", ["ranges", "no-ranges", "no-length"])
def test_any_web_server_is_read_to_the_end(web, tmp_path, manner):
    assert documents_built(f"{web}/{manner}/in.jsonl", tmp_path) == len(TEXTS)


@pytest.mark.parametrize(
    ("status", "cause"), [(404, "no object"), (403, "access is denied"), (503, "still fails.*503")]
)
def test_a_web_servers_refusal_is_named(web, tmp_path, monkeypatch, status, cause):
    monkeypatch.setenv("TOKENMILL_RETRY_SECONDS", "0.1")
    with pytest.raises(tm.TokenmillError, match=cause):
        documents_built(f"{web}/{status}/in.jsonl", tmp_path)


@pytest.fixture
def hub():
    server = HubServer()
    with (
        FlakyProxy(server.url, delay=0, failure_rate=0).running() as proxy,
        server.running(proxy.url),
    ):
        yield server, proxy


def test_a_file_on_the_hub_is_fetched_once(hub, tmp_path):
    server, proxy = hub
    server.push({"in.jsonl.gz": (packed := gzip.compress(LINES, 0))})
    assert documents_built(f"{REPO}/*.gz", tmp_path) == len(TEXTS)
    assert proxy.fetched_bytes("/resolve/") == len(packed) and len(proxy.exchanges) < 15
    assert len(files_named(f"{REPO}@{server.head}")) == 1


def test_many_files_on_the_hub_take_few_calls_of_its_api(hub, tmp_path):
    server, proxy = hub
    server.push({f"{number}.jsonl": b'{"text": "a"}\n' for number in range(40)})
    assert documents_built(f"{REPO}/*.jsonl", tmp_path) == 40
    assert proxy.count("GET", "/resolve/") == 40 and proxy.count("GET", "/api/") < 10


def test_a_push_to_the_hub_does_not_mix_two_files(hub):
    server, _ = hub
    server.push({"in.jsonl": LINES})
    with remote.open_file(f"{REPO}/in.jsonl") as file:
        head = file.read(100)
        server.push({"in.jsonl": LINES.upper()})
        assert head + file.read() == LINES


def test_an_azure_container_is_no_key():
    assert remote.is_url("abfss://data@account.dfs.core.windows.net/web/a.jsonl")
    for url in ("abfss://data:secret@account/a", "abfss://data@account/a?sig=1", "s3://data@b/a"):
        with pytest.raises(tm.TokenmillError, match="holds a user name or a key"):
            remote.is_url(url)
