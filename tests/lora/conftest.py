from types import SimpleNamespace

import pytest

from tests.planning.conftest import core, plan  # noqa: F401
from tests.support.adapters import write_adapters


@pytest.fixture(scope="session")
def tuned(tiny, tmp_path_factory):
    """A tiny Qwen3's `folder`, and the `paths` and `oracles` of its adapters. They are shared: do not change them."""
    folder, model = tiny("qwen3")
    paths, oracles = write_adapters(tmp_path_factory.mktemp("adapters"), model)
    return SimpleNamespace(folder=folder, paths=paths, oracles=oracles)
