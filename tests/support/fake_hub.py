"""A loopback server that answers like the Hugging Face Hub, serves plain files under /files/, and fails on request."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

PAGE = 3


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.commits, self.files = {}, {}, {}
        # By the end of a path, its next answers: a status, (status, headers), "cut" or "garble".
        self.faults = {}
        self.requests = []  # (path, headers, time)
        self.token = None
        self.ranges = self.etags = True
        self.before_sending = lambda path: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up early on purpose."""

    def publish(self, dataset, files, revision="main"):
        files = {path: data.encode() if isinstance(data, str) else data for path, data in files.items()}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[dataset, commit] = files
        self.revisions[dataset, revision] = self.revisions[dataset, commit] = commit
        return commit

    def asked(self, ending):
        return [request for request in self.requests if request[0].endswith(ending)]


def _entry(path, data):
    entry = {"type": "file", "path": path, "size": len(data)}
    if path.endswith((".parquet", ".zst", ".gz")):
        return entry | {"oid": "0" * 40, "lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data)}}
    return entry | {"oid": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        path = unquote(url.path)
        hub.requests.append((path, self.headers, time.monotonic()))
        fault = next((faults.pop(0) for end, faults in hub.faults.items() if path.endswith(end) and faults), None)
        if isinstance(fault, int | tuple):
            return self._send(*fault) if isinstance(fault, tuple) else self._send(fault)
        if path.startswith("/files/"):
            return self._send_file(path, hub.files.get(path.removeprefix("/files/")), fault)
        dataset, verb, rest = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)/(\w+)/(.*)", path).groups()
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._send(401, {"X-Error-Code": "GatedRepo"})
        if all(name != dataset for name, _ in hub.revisions):
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        if verb == "resolve":
            commit, _, name = rest.partition("/")
            return self._send_file(path, hub.commits[dataset, commit].get(name), fault)
        if not (commit := hub.revisions.get((dataset, rest))):
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        if verb == "revision":
            return self._send(200, {}, json.dumps({"id": dataset, "sha": commit}).encode())
        entries = [_entry(*file) for file in sorted(hub.commits[dataset, commit].items())]
        start = int(parse_qs(url.query).get("cursor", ["0"])[0])
        link = {"Link": f'<{hub.url}{url.path}?recursive=true&cursor={start + PAGE}>; rel="next"'}
        self._send(200, link if entries[start + PAGE :] else {}, json.dumps(entries[start : start + PAGE]).encode())

    def _send_file(self, path, data, fault):
        if data is None:
            return self._send(404, {"X-Error-Code": "EntryNotFound"})
        self.server.before_sending(path)
        status, headers = 200, {"ETag": f'"{hashlib.md5(data).hexdigest()}"'} if self.server.etags else {}
        if self.server.ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            first, last = int(wanted[1]), min(int(wanted[2]), len(data) - 1)
            if first > last:
                return self._send(416, headers | {"Content-Range": f"bytes */{len(data)}"})
            status, headers["Content-Range"], data = 206, f"bytes {first}-{last}/{len(data)}", data[first : last + 1]
        self._send(status, headers, data[::-1] if fault == "garble" else data, cut=fault == "cut")

    def _send(self, status, headers=(), body=b"", cut=False):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)
