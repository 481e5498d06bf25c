"""Downloads, against a hub on loopback."""

import hashlib
import json
import os
import random
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.server.test_lifecycle import GATED_KERNEL, write_plugin
from tests.support.server import PATIENCE_S, Server, wait_for

COMMIT = "c" * 40
FILES = {"a.safetensors": b"small", "b.safetensors": random.Random(0).randbytes(24 * 2**20)}
FETCH = """
import sys
from core.checkpoint.source import fetch, locate
fetch(locate("org/tiny", ["a.safetensors"], None, sys.argv[1]), ["a.safetensors", "b.safetensors"])
"""


def digest(content):
    return hashlib.sha256(content).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """The first answer for the large file stops half way, and is cut once `server.cut` is set."""

    def do_HEAD(self):
        content = self.server.files[self.path.rpartition("/")[2]]
        self.begin(200, len(content), {"ETag": f'"{digest(content)}"', "X-Repo-Commit": COMMIT})

    def do_GET(self):
        files = self.server.files
        if self.path.startswith("/api/"):
            tree = [{"type": "file", "path": name, "size": len(own), "oid": digest(own)} for name, own in files.items()]
            model = {"id": "org/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            content = json.dumps(tree if "/tree/" in self.path else model).encode()
            self.begin(200, len(content), {})
            self.wfile.write(content)
            return
        name, start = self.path.rpartition("/")[2], int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        content, size = files[name][start:], len(files[name])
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
        hub.files, hub.asked, hub.cut = FILES, [], threading.Event()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.cut.set()
        hub.shutdown()


@pytest.fixture(autouse=True)
def only_this_hub(hub, tmp_path, monkeypatch):
    """For new processes: the hub's client reads its address as it is imported."""
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")


def download(folder):
    return subprocess.Popen([sys.executable, "-c", FETCH, folder])


def downloaded(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*/snapshots/*/*")}


def test_a_dropped_connection_resumes_within_the_file(hub, tmp_path):
    hub.cut.set()
    assert download(tmp_path).wait(PATIENCE_S) == 0
    assert downloaded(tmp_path) == FILES
    assert len(hub.asked) == 3 and hub.asked[-1][1] > 0


def test_a_killed_download_keeps_its_whole_files_and_leaves_no_part(hub, tmp_path):
    first = download(tmp_path)
    wait_for(lambda: ("b.safetensors", 0) in hub.asked)
    first.kill()
    first.wait()
    assert list(tmp_path.rglob("*.incomplete"))
    assert download(tmp_path).wait(PATIENCE_S) == 0
    assert downloaded(tmp_path) == FILES and not list(tmp_path.rglob("*.incomplete"))
    assert [name for name, _ in hub.asked].count("a.safetensors") == 1


def test_weights_download_while_kernels_are_probed(hub, checkpoint, continuation, tmp_path):
    hub.files = {path.name: path.read_bytes() for path in checkpoint[0].iterdir()}
    weights = {name for name in hub.files if name.endswith(".safetensors")}
    flags = "--download-dir", tmp_path, "--skip-tokenizer-init"
    with Server("org/tiny", *flags, plugins=write_plugin(tmp_path, GATED_KERNEL)) as server:
        wait_for(lambda: server.process.poll() is not None or weights <= downloaded(tmp_path).keys())
        assert "Loading weights" not in server.log
        (tmp_path / "open").touch()
        reply = server.ready().post(
            "/generate", input_ids=[5, 6], sampling_params={"temperature": 0, "max_new_tokens": 3}
        )
        assert reply["output_ids"] == continuation([5, 6], 3)
        assert re.search(r"The engine started in [\d.]+ s: imports [\d.]+, .*probes [\d.]+, weights", server.log)
