"""A download that is cut off, against a hub on loopback."""

import hashlib
import json
import os
import random
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.server import PATIENCE_S, wait_for

COMMIT = "c" * 40
FILES = {"a.safetensors": b"small", "b.safetensors": random.Random(0).randbytes(24 * 2**20)}
FETCH = """
import sys
from core.checkpoint.source import fetch, locate
fetch(locate("org/tiny", ["a.safetensors"], None, sys.argv[1]), ["a.safetensors", "b.safetensors"])
"""


def digest(name):
    return hashlib.sha256(FILES[name]).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """The first answer for the large file stops half way, and is cut once `server.cut` is set."""

    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        self.begin(200, len(FILES[name]), {"ETag": f'"{digest(name)}"', "X-Repo-Commit": COMMIT})

    def do_GET(self):
        if self.path.startswith("/api/"):
            tree = [{"type": "file", "path": name, "size": len(FILES[name]), "oid": digest(name)} for name in FILES]
            model = {"id": "org/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            content = json.dumps(tree if "/tree/" in self.path else model).encode()
            self.begin(200, len(content), {})
            self.wfile.write(content)
            return
        name, start = self.path.rpartition("/")[2], int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        content, size = FILES[name][start:], len(FILES[name])
        is_cut = name == "b.safetensors" and (name, 0) not in self.server.asked
        self.server.asked.append((name, start))
        self.begin(206 if start else 200, len(content), {"Content-Range": f"bytes {start}-{size - 1}/{size}"})
        self.wfile.write(content[: size // 2] if is_cut else content)
        if is_cut:
            self.server.cut.wait(PATIENCE_S)

    def begin(self, status, length, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length}).items():
            self.send_header(name, value)
        self.end_headers()


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.asked, hub.cut = [], threading.Event()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.cut.set()
        hub.shutdown()


def download(hub, folder):
    """In a process of its own, since the hub's client reads its address as it is imported."""
    own = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    own |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(folder), "no_proxy": "*"}
    return subprocess.Popen([sys.executable, "-c", FETCH, folder], env=own)


def downloaded(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*/snapshots/*/*")}


def test_a_dropped_connection_resumes_within_the_file(hub, tmp_path):
    hub.cut.set()
    assert download(hub, tmp_path).wait(PATIENCE_S) == 0
    assert downloaded(tmp_path) == FILES
    assert len(hub.asked) == 3 and hub.asked[-1][1] > 0


def test_a_killed_download_keeps_its_whole_files_and_leaves_no_part(hub, tmp_path):
    first = download(hub, tmp_path)
    wait_for(lambda: ("b.safetensors", 0) in hub.asked)
    first.kill()
    first.wait()
    assert list(tmp_path.rglob("*.incomplete"))
    assert download(hub, tmp_path).wait(PATIENCE_S) == 0
    assert downloaded(tmp_path) == FILES and not list(tmp_path.rglob("*.incomplete"))
    assert [name for name, _ in hub.asked].count("a.safetensors") == 1
