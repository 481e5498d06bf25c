"""The Triton matrix-vector kernel, which serves linear and MoE layers at very small token counts."""

import pytest

from core.api import FP8_BLOCK, FP8_CHANNEL, NVFP4, UNQUANTIZED
from core.backends.triton import gemm
from core.backends.triton.gemm.matvec import Matvec
from core.testing import LinearCase
from core.testing.kernels import ARCHITECTURE, linear_need, make_kernel, matrix_case, moe_need
from tests.support.formats import FORMATS as STORED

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


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [1168, 12288])
def test_fp8_weights_take_inputs_far_outside_float16s_range(columns):
    kernel = make_kernel(LINEAR, linear_need(FP8_BLOCK, 139, columns, dtype="bfloat16"))
    case = LinearCase(kernel, STORED[FP8_BLOCK])  # The GEMV does not quantize its inputs, so it gets no allowance.
    for size in (2.0**-40, 1.0, 2.0**40):
        (x,) = case.inputs(1)
        x[:, ::97] *= 1000
        case.check_on([x * size])


def test_unsupported_layers_fall_back_to_the_tiled_gemm(calls):
    matrix_case(LINEAR, linear_need(NVFP4, 64, 64)).check(1)
    matrix_case(LINEAR, linear_need(UNQUANTIZED, 16, 2**15)).check(1)
    assert not calls
