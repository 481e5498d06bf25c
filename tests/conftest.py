from functools import cache

import pytest

from core.testing.models import write_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family)` is a checkpoint's folder and its transformers model. They are shared: do not change them."""

    @cache
    def checkpoint(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, write_checkpoint(folder, family)

    return checkpoint


@pytest.fixture(scope="session")
def pair(speculative_pair):
    """A short name for the `speculative_pair` fixture."""
    return speculative_pair
