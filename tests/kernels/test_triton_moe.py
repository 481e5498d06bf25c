import pytest

from core.api import UNQUANTIZED
from core.backends.triton import gemm
from tests.support.interpreter import mend_e4m3_rounding
from tests.support.kernels import FORMATS, matrix_case, moe_need

(BACKEND,) = gemm.core_moe_runners()
GROUPED = {"routing": "sigmoid_biased", "groups": 4, "kept_groups": 2, "routed_scale": 2.5}


@pytest.fixture(autouse=True)
def exact_rounding(monkeypatch):
    mend_e4m3_rounding(monkeypatch)


@pytest.mark.parametrize("weight_format", FORMATS)
def test_every_format(weight_format):
    case = matrix_case(BACKEND, moe_need(weight_format, hidden=144, intermediate=256, experts=3))
    for tokens in (0, 1, 5, 70):
        case.check(tokens)


def test_a_rank_sums_only_its_own_experts():
    case = matrix_case(BACKEND, moe_need(UNQUANTIZED, hidden=32, intermediate=16, experts=16, ep_size=2, **GROUPED))
    for tokens in (1, 2, 37):
        case.check(tokens)
