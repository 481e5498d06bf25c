"""Settings for a run of the whole repository. What a plugin's tests need is in `core.testing.pytest_plugin`."""

import fcntl
import gc
import os

import pytest

gc.set_threshold(50_000)  # Collect less often: every full collection walks all of torch and transformers.
os.environ["COLUMNS"] = ""  # Reports wrap at this width, and importing readline sets it for every child process.


def pytest_collection_finish():
    gc.freeze()  # What collection imported lives to the end, so no later garbage collection needs to walk it.


@pytest.fixture
def whole_gpu():
    """Ask for this in a test that reads the GPU's free memory. It then waits for the other workers' GPU tests."""


@pytest.fixture(autouse=True)
def _share_the_gpu(request, tmp_path_factory):
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    with (tmp_path_factory.getbasetemp().parent / "gpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if "whole_gpu" in request.fixturenames else fcntl.LOCK_SH)
        yield
