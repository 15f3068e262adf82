"""A proxy on loopback that makes a server slow and unreliable, and counts what passes.

    with FlakyProxy(s3_server.environment["AWS_ENDPOINT_URL"]).running() as proxy:
        ...  # This process and its children now reach S3 through the proxy.
        proxy.fetched_bytes(".gz"), proxy.count("GET"), proxy.failures

`delay`, `failure_rate` and `refuse` may be changed while it runs.
"""

import contextlib
import http.client
import random
import sys
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

_ERRORS = {500: "InternalError", 503: "SlowDown"}
_PER_CONNECTION = {"connection", "transfer-encoding", "expect", "keep-alive"}


@dataclass
class Exchange:
    method: str
    path: str  # With the query.
    headers: dict[str, str]  # The request's, by their names in lower case.
    sent: int  # Bytes in the request's body.
    status: int = 0
    fetched: int = 0  # Bytes in the answer's body.


class FlakyProxy(ThreadingHTTPServer):
    """`refuse(exchange)` may return a status with which to fail that request, or None."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target, *, delay=0.03, failure_rate=1 / 50, seed=0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.delay, self.failure_rate = urlsplit(target).netloc, delay, failure_rate
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"AWS_ENDPOINT_URL": self.url, "AWS_ENDPOINT_URL_S3": self.url}
        self.refuse = lambda exchange: None
        self.exchanges = []
        self.failures = 0
        self._random, self._lock = random.Random(seed), threading.Lock()

    @contextlib.contextmanager
    def running(self):
        """Serve, with the S3 endpoint of this process and its children set to the proxy."""
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        with self, pytest.MonkeyPatch.context() as patch:
            for name, value in self.environment.items():
                patch.setenv(name, value)
            try:
                yield self
            finally:
                self.shutdown()

    def count(self, method, part=""):
        """The requests of this method whose path holds `part`."""
        return sum(each.method == method and part in each.path for each in self.exchanges)

    def fetched_bytes(self, part=""):
        return sum(each.fetched for each in self.exchanges if part in each.path)

    def sent_bytes(self, part=""):
        return sum(each.sent for each in self.exchanges if part in each.path)

    def failure_for(self, exchange):
        with self._lock:
            self.exchanges.append(exchange)
            unlucky = self._random.random() < self.failure_rate
            status = self._random.choice(list(_ERRORS)) if unlucky else None
        status = self.refuse(exchange) or status
        with self._lock:
            self.failures += status is not None
        return status

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], ConnectionError):  # Clients get killed.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.upstream = http.client.HTTPConnection(self.server.target)

    def finish(self):
        self.upstream.close()
        super().finish()

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            length = int(self.headers.get("Content-Length", 0))
            if len(body := self.rfile.read(length)) < length:
                raise ConnectionResetError
            return body
        chunks = []
        while length := int(self.rfile.readline().split(b";")[0], 16):
            chunks.append(self.rfile.read(length))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def _forward(self):
        body = self._body()
        headers = {name.lower(): value for name, value in self.headers.items()}
        exchange = Exchange(self.command, unquote(self.path), headers, len(body))
        failure = self.server.failure_for(exchange)
        time.sleep(self.server.delay)
        if failure:
            return self._fail(exchange, failure)
        kept = {name: value for name, value in headers.items() if name not in _PER_CONNECTION}
        try:  # The Host header stays the proxy's, since the signature covers it.
            self.upstream.request(self.command, self.path, body or None, kept)
            answer = self.upstream.getresponse()
            content = answer.read()
        except (OSError, http.client.HTTPException):
            self.upstream.close()
            return self._fail(exchange, 503)
        self._answer(exchange, answer.status, answer.getheaders(), content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _forward

    def _fail(self, exchange, status):
        code = _ERRORS.get(status, "Refused")
        content = f"<Error><Code>{code}</Code><Message>{code}, says the proxy</Message></Error>"
        self._answer(exchange, status, [("Content-Type", "application/xml")], content.encode())

    def _answer(self, exchange, status, headers, content):
        head = self.command == "HEAD"
        exchange.status, exchange.fetched = status, 0 if head else len(content)
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in _PER_CONNECTION and (head or name.lower() != "content-length"):
                self.send_header(name, value)
        if not head:
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if not head:
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass
