"""A pytest plugin for testing backends. Enable it with `addopts = "-p core.testing.pytest_plugin"`.

It has no entry point, so installing core changes no other project's test run. It provides:

- the `gpu` marker, which skips a test when there is no CUDA device;
- Triton's interpreter when there is no CUDA device, so that Triton kernels run on the CPU;
- a temporary `CORE_CACHE_DIR`;
- the `speculative_pair` and `quick_probes` fixtures.
"""

import os
from collections.abc import Callable, Iterator
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

import pytest
import torch

if TYPE_CHECKING:
    from core.testing.drafts import Pair


def pytest_load_initial_conftests() -> None:
    """Turn on Triton's interpreter. Triton reads the variable when a kernel is defined, which a conftest may do."""
    if torch.cuda.is_available():
        return
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        from core.testing.interpreter import speed_up_interpreter

        speed_up_interpreter()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs a CUDA device; skipped without one")
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:triton.runtime.interpreter")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def core_cache_dir(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """Give the session its own cache folder, so that it neither writes nor trusts the user's cached probe results."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CORE_CACHE_DIR", str(tmp_path_factory.mktemp("core-cache")))
        yield


@pytest.fixture(scope="session")
def speculative_pair(tmp_path_factory: pytest.TempPathFactory) -> "Callable[[str], Pair]":
    """`speculative_pair(name)` returns a tiny target and its draft, for a key of `core.testing.drafts.PAIRS`.

    Each pair is written once and shared by the whole session, so a test must not modify it.
    """
    from core.testing.drafts import PAIRS

    return cache(lambda name: PAIRS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture
def quick_probes(monkeypatch: pytest.MonkeyPatch) -> None:
    """Have the test's engines probe one small step of each kernel, as a later start does, instead of every step size.

    In Triton's interpreter the full probe takes minutes.
    """
    monkeypatch.setattr("core.engine.worker.startup.probe_cache.ProbeCache.has_passed", lambda self, key: True)
