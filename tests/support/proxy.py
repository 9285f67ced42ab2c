"""A loopback proxy in front of an S3 server, which logs requests and can delay or spoil them.

    with Proxy(s3_port, hook=lambda request: 503 if request.path.endswith(".tar") else None) as proxy:
        Loader(url, batch_size=8, storage_options=proxy.storage_options)

The hook sees each `Request`, from many threads, and returns None to pass it on, an HTTP status to answer with, or:

    (status, code)  answer with that status and S3 error code
    "cut"           send half of the body, and close
    "stall"         send nothing until the client gives up or the proxy closes
    "drop"          close without passing the request on
    "lose_reply"    pass it on, and close without answering
    "ignore_range"  answer with the whole object
    "flip"          change one bit of the body
"""

import contextlib
import http.client
import re
import socket
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

S3_CODES = {403: "AccessDenied", 404: "NoSuchKey", 500: "InternalError", 503: "SlowDown"}


@dataclass
class Request:
    method: str
    path: str  # "/bucket/key"
    query: str
    range: str | None
    bytes_up: int
    headers: list[str]
    access_key: str | None
    bytes_down: int = 0
    fault: int | str | tuple | None = None


class Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, upstream_port, hook=None, latency=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port, self.hook, self.latency = upstream_port, hook, latency
        self.log = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.storage_options = {"endpoint_url": self.url}
        self.connections = set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()

    @contextlib.contextmanager
    def refusing(self):
        """Meanwhile nothing listens on its port."""
        self.__exit__()
        self.socket = socket.socket()
        self.server_bind()  # So that no one else takes the port.
        yield
        self.server_activate()
        self.__enter__()

    def requests(self, method="GET", suffix=""):
        return [request for request in self.log if request.method == method and request.path.endswith(suffix)]

    def bytes_down(self, suffix=""):
        return sum(request.bytes_down for request in self.requests("GET", suffix))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        self.server.connections.add(self.connection)
        with contextlib.suppress(ConnectionError), contextlib.closing(self.upstream):
            super().handle()
        self.server.connections.discard(self.connection)

    def forward(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        path, _, query = self.path.partition("?")
        key = re.search("Credential=([^/]+)", self.headers.get("Authorization", ""))
        request = Request(
            self.command, unquote(path), query, self.headers["Range"], len(body), list(self.headers), key and key[1]
        )
        self.server.log.append(request)
        fault = request.fault = self.server.hook(request) if self.server.hook else None
        time.sleep(self.server.latency)
        self.close_connection = fault in ("cut", "stall", "drop", "lose_reply") or len(body) < length
        if fault == "stall":
            self.connection.recv(1)
        elif isinstance(fault, int | tuple):
            status, code = fault if isinstance(fault, tuple) else (fault, S3_CODES.get(fault, "Injected"))
            error = f"<Error><Code>{code}</Code><Message>injected</Message></Error>"
            self.answer(status, [("Content-Length", len(error))], error.encode())
        elif fault != "drop" and len(body) == length:
            self.relay(request, body)

    def relay(self, request, body):
        # The Host header stays as it is, since the signature covers it.
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        if request.fault == "ignore_range":
            headers = self.signed_without_range()
        try:
            self.upstream.request(self.command, self.path, body, headers)
            reply = self.upstream.getresponse()
        except ConnectionError:  # The server closed an idle connection.
            self.upstream.close()
            self.upstream.request(self.command, self.path, body, headers)
            reply = self.upstream.getresponse()
        content = reply.read()
        length = reply.getheader("Content-Length", 0) if self.command == "HEAD" else len(content)
        hop = ("content-length", "transfer-encoding", "connection")
        kept = [(name, value) for name, value in reply.getheaders() if name.lower() not in hop]
        middle = len(content) // 2
        if request.fault == "flip" and content:
            content = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
        if request.fault == "cut":
            content = content[:middle]
        if request.fault != "lose_reply":
            request.bytes_down = len(content)
            self.answer(reply.status, [*kept, ("Content-Length", length)], content)

    def signed_without_range(self):
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import EnvProvider

        request = AWSRequest(self.command, f"http://127.0.0.1:{self.server.upstream_port}{self.path}")
        S3SigV4Auth(EnvProvider().load(), "s3", "us-east-1").add_auth(request)
        return dict(request.headers)

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass
