"""The Triton matrix-vector kernel, which serves linear and MoE layers at very small token counts."""

import pytest

from core.api import FP8_BLOCK, FP8_CHANNEL, NVFP4, UNQUANTIZED
from core.backends.triton import gemm
from core.backends.triton.gemm.matvec import Matvec
from core.testing.kernels import ARCHITECTURE, linear_need, matrix_case, moe_need

(LINEAR,), (MOE,) = gemm.core_quant_methods(), gemm.core_moe_runners()
WITHOUT_FP8_HARDWARE = (FP8_BLOCK, "sm80")
FORMATS = [*((name, ARCHITECTURE) for name in (UNQUANTIZED, FP8_BLOCK, FP8_CHANNEL)), WITHOUT_FP8_HARDWARE]


@pytest.fixture
def calls(monkeypatch):
    seen, call = [], Matvec.__call__
    monkeypatch.setattr(Matvec, "__call__", lambda *arguments: seen.append(1) or call(*arguments))
    return seen


@pytest.mark.parametrize(("weight_format", "device"), FORMATS)
def test_a_linear_layer_with_partial_blocks_in_several_steps(weight_format, device, calls):
    case = matrix_case(LINEAR, linear_need(weight_format, 139, 1168, bias=True, device=device))
    for tokens in (1, 3):
        calls.clear()
        case.check(tokens)
        assert calls


@pytest.mark.parametrize(("weight_format", "device"), FORMATS)
def test_experts_under_expert_parallelism(weight_format, device, calls):
    need = moe_need(weight_format, hidden=144, intermediate=256, experts=4, top_k=3, ep_size=2, device=device)
    matrix_case(MOE, need).check(1)
    assert calls


def test_unsupported_layers_fall_back_to_the_tiled_gemm(calls):
    matrix_case(LINEAR, linear_need(NVFP4, 64, 64)).check(1)
    matrix_case(LINEAR, linear_need(UNQUANTIZED, 16, 2**15)).check(1)
    assert not calls
