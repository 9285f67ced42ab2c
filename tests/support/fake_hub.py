"""A loopback server that answers like the Hugging Face Hub, serves plain files under /files/, and fails on request."""

import hashlib
import json
import re
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

PAGE = 3


class FakeHub(ThreadingHTTPServer):
    def __init__(self, certificate=None):
        """With `certificate`, a PEM file that also holds its key, it speaks TLS."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if certificate else None
        if certificate:
            self.tls.load_cert_chain(certificate)
        self.handshakes_to_drop = 0
        self.revisions, self.commits, self.files = {}, {}, {}
        # By the end of a path, its next answers: a status, (status, headers), "stall", "cut" or "garble".
        # The last three wait for an answer with a body.
        self.faults = {}
        self.requests = []  # (method, path, headers, time)
        self.token = None
        self.ranges = self.etags = True
        self.xet = False  # Whether a repository's files are offered through Xet, each as one uncompressed chunk.
        self.xorbs = {}
        self.before_sending = lambda path: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, request, client_address):
        if not self.tls:
            super().finish_request(request, client_address)
        elif self.handshakes_to_drop:
            self.handshakes_to_drop -= 1
            request.recv(1 << 16)  # Unread, the client's greeting would turn the close into a reset.
        else:
            with self.tls.wrap_socket(request, server_side=True) as connection:
                super().finish_request(connection, client_address)

    def handle_error(self, request, client_address):
        """Clients hang up early on purpose."""

    def publish(self, dataset, files, revision="main"):
        files = {path: data.encode() if isinstance(data, str) else data for path, data in files.items()}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[dataset, commit] = files
        self.revisions[dataset, revision] = self.revisions[dataset, commit] = commit
        return commit

    def asked(self, ending, method="GET"):
        """The (headers, time) of each such request."""
        return [(headers, at) for used, path, headers, at in self.requests if used == method and path.endswith(ending)]


def _entry(path, data):
    entry = {"type": "file", "path": path, "size": len(data)}
    if path.endswith((".parquet", ".zst", ".gz")):
        lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
        return entry | {"oid": "0" * 40, "lfs": lfs}
    return entry | {"oid": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        path = unquote(url.path)
        hub.requests.append((self.command, path, self.headers, time.monotonic()))
        fault = self._next_fault(path)
        if fault == "stall":
            return time.sleep(60)
        if isinstance(fault, int | tuple):
            return self._send(*fault) if isinstance(fault, tuple) else self._send(fault)
        if path.startswith("/files/"):
            return self._send_file(path, hub.files.get(path.removeprefix("/files/")), fault)
        if path == "/xet-token":
            token = {"X-Xet-Access-Token": "dummy", "X-Xet-Token-Expiration": int(time.time()) + 3600}
            return self._send(200, token | {"X-Xet-Cas-Url": f"{hub.url}/xet"})
        if path.startswith("/xet/"):
            return self._send_xet(path, fault)
        if not (route := re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(\w+)/(.*))?", path)):
            return self._send(404)
        dataset, verb, rest = route[1], route[2] or "revision", route[3] or "main"
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._send(401, {"X-Error-Code": "GatedRepo"})
        if all(name != dataset for name, _ in hub.revisions):
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        if verb == "resolve":
            commit, _, name = rest.partition("/")
            commit = hub.revisions[dataset, commit]
            data = hub.commits[dataset, commit].get(name)
            entry = _entry(name, data or b"")
            headers = {"X-Repo-Commit": commit, "ETag": f'"{entry.get("lfs", entry)["oid"]}"'}
            if hub.xet and data:
                name, length = hashlib.sha256(data).hexdigest(), len(data).to_bytes(3, "little")
                hub.xorbs[name] = b"\0" + length + b"\0" + length + data
                headers |= {"X-Xet-Hash": name, "X-Xet-Refresh-Route": f"{hub.url}/xet-token"}
            return self._send_file(path, data, fault, headers)
        if not (commit := hub.revisions.get((dataset, rest))):
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        if verb == "revision":
            return self._send(200, {}, json.dumps({"id": dataset, "sha": commit}).encode())
        entries = [_entry(*file) for file in sorted(hub.commits[dataset, commit].items())]
        start = int(parse_qs(url.query).get("cursor", ["0"])[0])
        link = {"Link": f'<{hub.url}{url.path}?recursive=true&cursor={start + PAGE}>; rel="next"'}
        self._send(200, link if entries[start + PAGE :] else {}, json.dumps(entries[start : start + PAGE]).encode())

    do_HEAD = do_GET

    def _send_xet(self, path, fault):
        """A xorb holds a file's chunks, and a reconstruction says which of them make the file."""
        hub, name = self.server, path.split("/")[-1]
        if path.endswith("/xorb"):
            return self._send_file(path, hub.xorbs[path.split("/")[-2]], fault)
        if not path.startswith("/xet/v1/reconstructions/"):
            return self._send(404)
        size, chunks = len(hub.xorbs[name]), {"start": 0, "end": 1}
        place = {"range": chunks, "url": f"{hub.url}/xet/{name}/xorb?signature=hunter2"}
        reconstruction = {
            "offset_into_first_range": 0,
            "terms": [{"hash": name, "unpacked_length": size - 8, "range": chunks}],
            "fetch_info": {name: [place | {"url_range": {"start": 0, "end": size - 1}}]},
        }
        self._send(200, {}, json.dumps(reconstruction).encode())

    def _next_fault(self, path):
        for ending, faults in self.server.faults.items():
            if path.endswith(ending) and faults and not (self.command == "HEAD" and isinstance(faults[0], str)):
                return faults.pop(0)
        return None

    def _send_file(self, path, data, fault, headers=None):
        if data is None:
            return self._send(404, {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            self.server.before_sending(path)
        status, headers = 200, headers or ({"ETag": f'"{hashlib.md5(data).hexdigest()}"'} if self.server.etags else {})
        if self.server.ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            first, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
            if first > last:
                return self._send(416, headers | {"Content-Range": f"bytes */{len(data)}"})
            status, headers["Content-Range"], data = 206, f"bytes {first}-{last}/{len(data)}", data[first : last + 1]
        self._send(status, headers, data[::-1] if fault == "garble" else data, cut=fault == "cut")

    def _send(self, status, headers=(), body=b"", cut=False):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)
