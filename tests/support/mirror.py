"""A hub mirror on loopback, with every weakness that real ones have shown.

It has no tree listing, names a new commit in each answer, and its 404s carry none of the hub's error headers.
"""

import hashlib
import itertools
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.server import PATIENCE_S


class Mirror(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.files = f"http://127.0.0.1:{self.server_port}", files
        self.commits = (f"{number:040x}" for number in itertools.count(1))
        self.lock = threading.Lock()
        self.asked = []
        """The name and starting byte offset of each file that the mirror sent."""
        self.revisions = set()
        """The revisions at which files were requested."""
        self.sent_bytes = 0
        self.refusals = {}
        """The error statuses to return for the next requests to a path, keyed by the path's last component."""
        self.stalls, self.cut = None, threading.Event()
        """The first response for the file named by `stalls` stops halfway, and is dropped once `cut` is set."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mirror, parts = self.server, self.path.partition("?")[0].split("/")[1:]
        with mirror.lock:
            commit = next(mirror.commits)
        match parts:
            case [*_, last] if mirror.refusals.get(last):
                self._answer(mirror.refusals[last].pop(0))
            case ["api", "models", "org", "tiny"] | ["api", "models", "org", "tiny", "revision", _]:
                info = {"id": "org/tiny", "sha": commit, "siblings": [{"rfilename": name} for name in mirror.files]}
                self._answer(200, json.dumps(info).encode())
            case ["org", "tiny", "resolve", revision, name] if name in mirror.files:
                mirror.revisions.add(revision)
                self._send_file(name, commit)
            case _:
                self._answer(404)

    do_HEAD = do_GET

    def _send_file(self, name, commit):
        mirror, whole = self.server, self.server.files[name]
        headers = {"ETag": f'"{hashlib.sha256(whole).hexdigest()}"', "X-Repo-Commit": commit}
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        start = int(first)
        content = whole[start : int(last) + 1 if last else None]
        if is_range := "Range" in self.headers:
            headers["Content-Range"] = f"bytes {start}-{start + len(content) - 1}/{len(whole)}"
        stalls = self.command == "GET" and name == mirror.stalls and (name, 0) not in mirror.asked
        if self.command == "GET":
            mirror.asked.append((name, start))
            mirror.sent_bytes += len(content)
        self._answer(206 if is_range else 200, content, headers, len(content) // 2 if stalls else None)
        if stalls:
            mirror.cut.wait(PATIENCE_S)

    def _answer(self, status, content=b"", headers=None, stop=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[:stop])

    def log_message(self, *_):
        pass


@contextmanager
def serve_mirror(files):
    with Mirror(files) as mirror:
        threading.Thread(target=mirror.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield mirror
        finally:
            mirror.cut.set()
            mirror.shutdown()
