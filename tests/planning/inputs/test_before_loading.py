"""Planning reads only the headers of the weight files, and imports no torch."""

import ctypes
import os
import struct
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from core import Engine
from core.errors import RefusedError
from tests.planning.support import DEEPSEEK, NVFP4

IN_OPEN, IN_CLOSE_NOWRITE = 0x20, 0x10


class WeightWatch:
    """The kernel counts every open of a weight file, by any library or process; a spy sees how far Python read."""

    def __init__(self, folder, monkeypatch):
        self._header_ends = {
            path.name: 8 + int.from_bytes(path.read_bytes()[:8], "little") for path in folder.glob("*.safetensors")
        }
        self.header_reads = Counter()
        libc = ctypes.CDLL(None)
        self.events = libc.inotify_init1(os.O_NONBLOCK)
        # Closes are watched too, because the kernel merges like events that follow each other.
        assert libc.inotify_add_watch(self.events, bytes(folder), IN_OPEN | IN_CLOSE_NOWRITE) >= 0
        real_open = Path.open

        @contextmanager
        def spied(path, *arguments, **options):
            with real_open(path, *arguments, **options) as file:
                yield file
                if os.lseek(file.fileno(), 0, os.SEEK_CUR) <= self._header_ends[path.name]:
                    self.header_reads[path.name] += 1

        def open_(path, *arguments, **options):
            return (spied if path.name in self._header_ends else real_open)(path, *arguments, **options)

        monkeypatch.setattr(Path, "open", open_)

    def opened_for_data(self):
        opens, events = Counter(), b""
        with suppress(BlockingIOError):
            events = os.read(self.events, 2**20)
        while events:
            _, mask, _, length = struct.unpack_from("iIII", events)
            name, events = events[16 : 16 + length].rstrip(b"\0").decode(), events[16 + length :]
            opens[name] += mask == IN_OPEN and name in self._header_ends
        assert opens >= self.header_reads and self.header_reads.keys() == self._header_ends.keys()
        return set(opens - self.header_reads)


@pytest.fixture
def folder(tiny):
    return tiny("qwen3")[0]


@pytest.fixture
def watch(folder, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("needs inotify")
    watch = WeightWatch(folder, monkeypatch)
    yield watch
    os.close(watch.events)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--attention-backend triton", "cannot run device cpu"),
        ("--max-total-tokens 32 --context-length 200", "KV cache"),
        ("""--json-model-override-args '{"intermediate_size": 128}'""", "on the shape of"),
    ],
)
def test_a_server_that_is_refused_opens_no_weight_data(core, folder, watch, flags, cause):
    status, _, errors = core("serve", folder, "--device cpu --port 0", flags)
    assert status == 3 and cause in errors
    assert not watch.opened_for_data()


def test_an_engine_that_is_refused_opens_no_weight_data(folder, watch):
    with pytest.raises(RefusedError, match="cannot run device cpu"):
        Engine(folder, device="cpu", attention_backend="triton")
    assert not watch.opened_for_data()


def test_an_engine_that_is_accepted_is_seen_to_open_weight_data(folder, watch):
    Engine(folder, device="cpu", skip_tokenizer_init=True, max_total_tokens=64)
    assert watch.opened_for_data() == {path.name for path in folder.glob("*.safetensors")}


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("plan {weights}", 0),
        ("plan {nvfp4} --gpu b200 --json", 0),
        ("plan {nvfp4} --gpu h100 --moe-runner-backend flashinfer_trtllm", 3),
        ("plugins", 0),
    ],
)
def test_planning_imports_no_torch_and_no_kernel_library(folder, model, arguments, status):
    paths = {"weights": folder, "nvfp4": model(DEEPSEEK, NVFP4)}
    command = [sys.executable, "-X", "importtime", "-m", "core", *(w.format(**paths) for w in arguments.split())]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == status and {"core", "pluggy"} <= imported
    assert not imported & {"torch", "triton", "numpy", "transformers", "safetensors", "flashinfer", "sgl_kernel"}
    assert not imported & {"huggingface_hub", "fastapi"}  # Either takes longer to import than a whole plan.
