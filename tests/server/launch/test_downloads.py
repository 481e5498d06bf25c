"""Downloads that are interrupted or that overlap start-up, in processes of their own."""

import os
import random
import re
import subprocess
import sys

import pytest

from tests.server.launch.test_lifecycle import GATED_KERNEL, write_plugin
from tests.support.mirror import serve_mirror
from tests.support.server import PATIENCE_S, Server, wait_for

FILES = {"a.safetensors": b"small", "b.safetensors": random.Random(0).randbytes(24 * 2**20)}
FETCH = """
import sys
from core.checkpoint.source import fetch, locate
fetch(locate("org/tiny", ["a.safetensors"], None, sys.argv[1]), ["a.safetensors", "b.safetensors"])
"""


@pytest.fixture
def hub():
    with serve_mirror(FILES) as hub:
        hub.stalls = "b.safetensors"
        yield hub


@pytest.fixture(autouse=True)
def only_this_hub(hub, tmp_path, monkeypatch):
    """Point subprocesses at the mirror. The hub client reads its endpoint at import, so this process cannot use it."""
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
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
