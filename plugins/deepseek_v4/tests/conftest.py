"""A tiny DeepSeek-V4 that the tests share."""

import pytest

from core.testing.models import write_checkpoint
from core_deepseek_v4.tiny import TINY


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a checkpoint as `save_pretrained` writes it, and the transformers model. Do not modify either."""
    folder = tmp_path_factory.mktemp("deepseek-v4")
    return folder, write_checkpoint(folder, TINY)
