import pytest

from core.api import UNQUANTIZED
from core.backends.triton import gemm
from tests.support.interpreter import mend_e4m3_rounding
from tests.support.kernels import ARCHITECTURE, FORMATS, linear_need, matrix_case

(BACKEND,) = gemm.core_quant_methods()
QUANTIZED = [name for name in FORMATS if name != UNQUANTIZED]


@pytest.fixture(autouse=True)
def exact_rounding(monkeypatch):
    mend_e4m3_rounding(monkeypatch)


@pytest.mark.parametrize("device", [ARCHITECTURE, "sm80"])
@pytest.mark.parametrize("weight_format", QUANTIZED)
def test_every_format_with_partial_blocks_and_a_bias(weight_format, device):
    case = matrix_case(BACKEND, linear_need(weight_format, 200, 272, bias=True, device=device))
    for tokens in (0, 1, 17, 131):
        case.check(tokens)
