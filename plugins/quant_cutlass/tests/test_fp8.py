"""The FP8 linear backend on sgl_kernel: against stand-ins on a CPU, and the real kernels on a GPU."""

import pytest
from packaging.specifiers import SpecifierSet

from core.api import FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, FP8_TENSOR_STATIC, NVFP4
from core.testing.kernels import GPU_TOKEN_COUNTS, linear_need, matrix_case, offer_for, uneven_case
from core.testing.libraries import (
    block_scaled_mm,
    import_without_init,
    sgl_per_token_group_quant_8bit,
    sgl_per_token_quant_fp8,
    stand_in_package,
)
from core_quant_cutlass import core_quant_methods

BACKEND, *_ = core_quant_methods()


def fp8_blockwise_scaled_mm(call):
    assert call.scales_a.T.is_contiguous()
    return block_scaled_mm(call.mat_a, call.scales_a, call.mat_b, call.scales_b).to(call.out_dtype)


def fp8_scaled_mm(call):
    assert call.mat_b.T.is_contiguous() and call.scales_b.numel() == call.mat_b.shape[1]
    product = call.mat_a.float() @ call.mat_b.float() * call.scales_a * call.scales_b.flatten()
    return (product if call.bias is None else product + call.bias).to(call.out_dtype)


STAND_INS = {"gemm": [sgl_per_token_group_quant_8bit, sgl_per_token_quant_fp8, fp8_blockwise_scaled_mm, fp8_scaled_mm]}


def is_offered(need):
    return not all(offer.objections(need) for offer in BACKEND.offers)


@pytest.mark.parametrize(
    ("weight_format", "device", "rows", "columns", "offered"),
    [
        (FP8_BLOCK, "sm90", 2112, 7168, True),
        (FP8_BLOCK, "sm100", 7168, 128, True),
        (FP8_BLOCK, "sm90", 7168, 192, False),
        (FP8_BLOCK, "sm89", 7168, 2048, False),
        (FP8_CHANNEL, "sm89", 200, 144, True),
        (FP8_CHANNEL, "sm80", 200, 144, False),
        (FP8_TENSOR, "sm90", 204, 144, False),
        (FP8_TENSOR_STATIC, "sm90", 200, 136, False),
        (NVFP4, "sm100", 7168, 2048, False),
    ],
)
def test_offers_follow_the_kernels_limits(weight_format, device, rows, columns, offered):
    assert is_offered(linear_need(weight_format, rows, columns, device=device)) == offered


@pytest.mark.parametrize("weight_format", [FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, FP8_TENSOR_STATIC])
def test_a_release_is_accepted_exactly_if_the_calls_work_with_it(monkeypatch, weight_format):
    monkeypatch.setattr("core_quant_cutlass.fp8.sgl_kernel", stand_in_package(monkeypatch, "sgl_kernel", STAND_INS))
    version = import_without_init(monkeypatch, "sgl_kernel.version").__version__
    need = linear_need(weight_format, 200, 256, bias=True)
    ranges = [each for each in (*BACKEND.requires, *offer_for(BACKEND, need).requires) if each.name == "sglang-kernel"]
    case = matrix_case(BACKEND, need)
    if all(version in SpecifierSet(each.versions) for each in ranges):
        for tokens in (0, 1, 17):
            case.check(tokens)
    else:
        with pytest.raises(AttributeError, match="fp8_blockwise_scaled_mm"):
            case.check(1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("weight_format", "rows", "columns", "changes"),
    [
        (FP8_BLOCK, 2112, 7168, {}),
        (FP8_BLOCK, 3072, 1536, {"bias": True}),
        (FP8_BLOCK, 7168, 128, {}),
        (FP8_BLOCK, 100, 384, {"bias": True, "dtype": "float16"}),
        (FP8_CHANNEL, 4608, 7168, {}),
        (FP8_CHANNEL, 200, 144, {"bias": True, "dtype": "float16"}),
        (FP8_TENSOR, 2112, 1024, {"bias": True}),
        (FP8_TENSOR_STATIC, 1024, 2048, {}),
    ],
    ids=str,
)
def test_linears_match_the_formula(weight_format, rows, columns, changes):
    pytest.importorskip("sgl_kernel")
    need = linear_need(weight_format, rows, columns, **changes)
    if not is_offered(need):
        pytest.skip("not offered on this GPU")
    case = matrix_case(BACKEND, need) if weight_format == FP8_BLOCK else uneven_case(BACKEND, need)
    for tokens in GPU_TOKEN_COUNTS:
        case.check(tokens)
        assert case.run(*case.inputs(tokens)).is_contiguous()
    for tokens in (17, 1031):
        case.check(tokens, replay=True)
