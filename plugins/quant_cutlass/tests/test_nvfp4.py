"""`flashinfer_cutlass` against stand-ins that take the real signatures and read operands as the launcher does."""

import pytest
import torch

from core.api import GPUS, NVFP4
from core.testing.kernels import linear_need, matrix_case, uneven_case
from core.testing.libraries import (
    autotuned_token_counts,
    block_scale_interleave,
    fp4_quantize,
    from_fp4,
    operand,
    stand_in,
    to_fp4,
    unswizzle,
)
from core_quant_cutlass import core_quant_methods

flashinfer = pytest.importorskip("flashinfer")

_, BACKEND, _ = core_quant_methods()
OFFER, _ = BACKEND.offers


def mm_fp4(call):
    assert call.backend == "cutlass"
    flashinfer.gemm.gemm_base._check_mm_fp4_problem_size(**vars(call))
    blocks = call.a.shape[1] // 8

    def expanded(values, scales):
        assert values.is_contiguous()
        return from_fp4(values, unswizzle(operand(scales, torch.uint8, *scales.shape), len(values), blocks))

    product = expanded(call.a, call.a_descale) @ expanded(call.b.T, call.b_descale.T).T
    return (product * call.alpha).to(call.out_dtype)


@pytest.mark.parametrize("global_scale", [1.0, 0.37, 448.0])
def test_the_stand_ins_round_to_nvfp4_exactly_as_flashinfers_reference_does(global_scale):
    from flashinfer.trace.templates.moe import _unpack_fp4_e2m1
    from flashinfer.trace.templates.quantize import _fp4_quantize_reference

    # Rows from those whose scales underflow to those that saturate, then zeros, and every tie between two codes.
    x = torch.randn(32, 64, generator=torch.Generator().manual_seed(0)) * torch.arange(-18.0, 14).exp2()[:, None]
    x = torch.cat([x, torch.zeros(1, 64), (torch.arange(64) % 49 / 4 - 6).index_fill(0, torch.arange(4) * 16, 6)[None]])
    scale, limit = torch.tensor([global_scale]), 6 * 448 / global_scale
    values, scales = to_fp4(x, scale)
    expected_values, expected_scales = _fp4_quantize_reference(x.clamp(-limit, limit), scale)
    assert torch.equal(values, expected_values) and torch.equal(scales.float(), expected_scales.float())
    assert torch.equal(from_fp4(values, scales), _unpack_fp4_e2m1(values) * scales.float().repeat_interleave(16, dim=1))


@pytest.mark.parametrize("make_case", [matrix_case, uneven_case])
@pytest.mark.parametrize(
    ("rows", "columns", "changes"),
    [(256, 512, {"dtype": "bfloat16"}), (320, 288, {"dtype": "float16", "bias": True})],
    ids=["whole tiles", "partial tiles"],
)
def test_prepared_weights_give_the_right_answer(monkeypatch, make_case, rows, columns, changes):
    for each in (fp4_quantize, block_scale_interleave, mm_fp4):
        stand_in(monkeypatch, flashinfer, each)
    case = make_case(BACKEND, linear_need(NVFP4, rows, columns, device="sm100", **changes))
    for tokens in (0, 1, 17, 1031):
        case.check(tokens)


@pytest.mark.parametrize("device", sorted(GPUS))
def test_architectures_are_those_that_the_library_names(device):
    offered = not OFFER.objections(linear_need(NVFP4, 2112, 7168, device=device))
    assert offered == flashinfer.mm_fp4.is_backend_supported("cutlass", int(device.removeprefix("sm")))


def test_only_warm_up_runs_the_autotuner(monkeypatch):
    for each in (fp4_quantize, block_scale_interleave, mm_fp4):
        stand_in(monkeypatch, flashinfer, each)
    tuned = autotuned_token_counts(monkeypatch, flashinfer.autotuner, flashinfer, "mm_fp4", "a")
    case = matrix_case(BACKEND, linear_need(NVFP4, 256, 512, device="sm100"))
    case.run.func.__self__.warm_up(case.weights, [1, 16])
    case.check(3)
    assert tuned == [16, 1]
