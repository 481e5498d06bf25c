"""FlashInfer's block-FP8 GEMMs against a stand-in that takes the real signature, and reads scales as documented."""

import pytest
import torch

from core.api import FP8_BLOCK, GPUS
from core.testing.kernels import ON_GPU, linear_need, matrix_case
from core.testing.libraries import from_fp8_blocks, interpreted_quantize_fp8, operand, stand_in
from core_quant_cutlass import core_quant_methods

flashinfer = pytest.importorskip("flashinfer")
groupwise = pytest.importorskip("core_quant_cutlass.groupwise")

BACKENDS = {each.name.removeprefix("flashinfer_"): each for each in core_quant_methods() if "flashinfer" in each.name}
E4M3 = torch.float8_e4m3fn


def gemm_fp8_nt_groupwise(call):
    checks = flashinfer.gemm.gemm_base
    checks._check_gemm_fp8_nt_groupwise_problem_size(**vars(call))
    getattr(checks, f"_{call.backend}_gemm_fp8_nt_groupwise_requirement")(**vars(call))
    (tokens, columns), rows = call.a.shape, len(call.b)
    assert tokens % 4 == rows % 128 == 0 and call.scale_granularity_mnk == (1, 128, 128)
    if call.backend == "cutlass":
        assert call.scale_major_mode == "MN"
        a_scale = operand(call.a_scale, torch.float32, columns // 128, tokens).T
        b_scale = operand(call.b_scale, torch.float32, columns // 128, rows // 128).T
    else:  # Both are contiguous along their first axis, and the kernel writes bfloat16 whatever it is asked.
        assert (call.scale_major_mode, call.out_dtype) == (None, torch.bfloat16)
        a_scale = operand(call.a_scale.T, torch.float32, columns // 128, tokens).T
        b_scale = operand(call.b_scale.T, torch.float32, rows // 128, columns // 128)
    a = operand(call.a, E4M3, tokens, columns).float() * a_scale.repeat_interleave(128, dim=1)
    assert a.isfinite().all()
    return (a @ from_fp8_blocks(operand(call.b, E4M3, rows, columns), b_scale).T).to(call.out_dtype)


def offers(name, need):
    return any(not offer.objections(need) for offer in BACKENDS[name].offers)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize(("rows", "columns", "bias"), [(512, 512, False), (320, 256, True)], ids=["square", "partial"])
def test_prepared_weights_give_the_right_answer(monkeypatch, name, rows, columns, bias):
    stand_in(monkeypatch, flashinfer.gemm, gemm_fp8_nt_groupwise)
    monkeypatch.setattr(flashinfer.gemm.gemm_base, "is_sm12x_supported", lambda device: True)  # The strictest checks.
    if not ON_GPU:
        monkeypatch.setattr(groupwise, "quantize_fp8", interpreted_quantize_fp8)
    need = linear_need(FP8_BLOCK, rows, columns, device="sm100", dtype="bfloat16", bias=bias)
    case = matrix_case(BACKENDS[name], need)
    for tokens in (0, 1, 4, 6):
        case.check(tokens)


@pytest.mark.parametrize("name", BACKENDS)
def test_architectures_are_those_that_the_library_names(name):
    supported = flashinfer.gemm.gemm_fp8_nt_groupwise.is_backend_supported
    for device in GPUS:
        need = linear_need(FP8_BLOCK, 2112, 7168, device=device, dtype="bfloat16")
        assert offers(name, need) == supported(name, int(device.removeprefix("sm"))), device


@pytest.mark.parametrize(("columns", "dtype"), [(384, "bfloat16"), (256, "float16")])
def test_only_cutlass_takes_an_odd_number_of_groups_or_float16(columns, dtype):
    need = linear_need(FP8_BLOCK, 256, columns, device="sm100", dtype=dtype)
    assert offers("cutlass", need) and not offers("trtllm", need)
