import gc
import os
from functools import cache
from importlib.util import find_spec

import pytest
import torch

gc.set_threshold(50_000)  # Every full collection walks all of torch and transformers.
os.environ["COLUMNS"] = ""  # Reports would wrap at it, and importing readline sets it for every child.

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined.
    if find_spec("triton"):
        from tests.support.interpreter import drop_idle_work

        drop_idle_work()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """Keeps passed probes out of the user's cache, and an earlier run's from standing in for this one's."""
    os.environ["CORE_CACHE_DIR"] = str(tmp_path_factory.mktemp("core-cache"))


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """`pair(name)` is a tiny target with what speculates for it. They are shared: do not change them."""
    from core.testing.drafts import PAIRS

    return cache(lambda name: PAIRS[name](tmp_path_factory.mktemp(name)))
