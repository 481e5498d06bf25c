"""Tests how many prompt tokens a step takes before it starts no further prompt."""

import pytest

from core.planning.explain.planner import run_planner
from core.planning.inputs.plugins.registry import discover
from core.planning.settings import make_settings
from tests.planning.support import DENSE, MOE, write_model


@pytest.mark.parametrize(
    ("config", "flags", "tokens"),
    [
        pytest.param(DENSE, {}, 4096, id="dense"),
        pytest.param(DENSE, {"chunked_prefill_size": 32768}, 16384, id="a large chunk"),
        pytest.param(DENSE, {"chunked_prefill_size": 2048}, 2048, id="a small chunk"),
        pytest.param(DENSE, {"tp_size": 8}, 8192, id="small shards"),
        pytest.param(DENSE, {"pp_size": 2}, 8192, id="a pipeline"),
        pytest.param(MOE, {}, 8192, id="experts"),
    ],
)
def test_only_large_dense_matrices_saturate_a_gpu_before_the_chunk_is_full(config, flags, tokens, tmp_path):
    settings = make_settings({"model_path": str(write_model(tmp_path, config)), "gpu": "h200", **flags}, {})
    assert run_planner(settings, discover(), to_serve=False).plan.saturating_tokens == tokens
