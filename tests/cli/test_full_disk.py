"""A full disk gives one clear line, whichever library was writing."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from core.checkpoint import hub
from core.checkpoint.source import Source
from core.errors import CheckpointError, CoreError
from core.utils.disk import reporting_full_disk


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's device that is always full")
def test_output_that_cannot_be_written_is_one_line():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([sys.executable, "-m", "core", "flags"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr == "core: cannot write: the disk is full (No space left on device); free some space\n"


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.EDQUOT, os.strerror(errno.EDQUOT), "cache/kernel"), "to cache/kernel: the disk is full"),
        (RuntimeError("I/O error: No space left on device (os error 28)"), "the disk is full"),
        (FileNotFoundError(errno.ENOENT, "No usable temporary directory found in ['tmp']"), "set TMPDIR"),
    ],
)
def test_a_full_disk_is_found_behind_another_error(error, message):
    with pytest.raises(CoreError, match=message), reporting_full_disk():
        raise ValueError("compilation failed") from error


def test_other_errors_pass_unchanged():
    with pytest.raises(PermissionError), reporting_full_disk():
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


def test_a_download_blames_the_disk_and_not_the_hub(monkeypatch, tmp_path):
    def download(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(hub, "hf_hub_download", download)
    with pytest.raises(CheckpointError, match=r"the disk is full.*--download-dir"):
        hub.download(Source(str(tmp_path), repo="acme/model"), ["model.safetensors"])
