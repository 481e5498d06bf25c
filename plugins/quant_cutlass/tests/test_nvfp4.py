"""`flashinfer_cutlass` against stand-ins that take the real signatures and read operands as the launcher does."""

import pytest
import torch

from core.api import GPUS, NVFP4
from core.testing.kernels.building import linear_need, matrix_case
from core_quant_cutlass import core_quant_methods
from tests.support import emulation
from tests.support.emulation import from_fp4, operand, uneven_case, unswizzle

flashinfer = pytest.importorskip("flashinfer")

_, BACKEND = core_quant_methods()
(OFFER,) = BACKEND.offers


def mm_fp4(call):
    assert call.backend == "cutlass"
    flashinfer.gemm.gemm_base._check_mm_fp4_problem_size(**vars(call))
    blocks = call.a.shape[1] // 8

    def expanded(values, scales):
        assert values.is_contiguous()
        return from_fp4(values, unswizzle(operand(scales, torch.uint8, *scales.shape), len(values), blocks))

    product = expanded(call.a, call.a_descale) @ expanded(call.b.T, call.b_descale.T).T
    return (product * call.alpha).to(call.out_dtype)


@pytest.mark.parametrize("make_case", [matrix_case, uneven_case])
@pytest.mark.parametrize(
    ("rows", "columns", "changes"),
    [(256, 512, {"dtype": "bfloat16"}), (320, 288, {"dtype": "float16", "bias": True})],
    ids=["whole tiles", "partial tiles"],
)
def test_prepared_weights_give_the_right_answer(monkeypatch, make_case, rows, columns, changes):
    for each in (emulation.fp4_quantize, emulation.block_scale_interleave, mm_fp4):
        emulation.stand_in(monkeypatch, flashinfer, each)
    case = make_case(BACKEND, linear_need(NVFP4, rows, columns, device="sm100", **changes))
    for tokens in (0, 1, 17, 1031):
        case.check(tokens)


@pytest.mark.parametrize("device", sorted(GPUS))
def test_architectures_are_those_that_the_library_names(device):
    offered = not OFFER.objections(linear_need(NVFP4, 2112, 7168, device=device))
    assert offered == flashinfer.mm_fp4.is_backend_supported("cutlass", int(device.removeprefix("sm")))


def test_only_warm_up_runs_the_autotuner(monkeypatch):
    for each in (emulation.fp4_quantize, emulation.block_scale_interleave, mm_fp4):
        emulation.stand_in(monkeypatch, flashinfer, each)
    tuned = emulation.autotuned_token_counts(monkeypatch, flashinfer, "mm_fp4", "a")
    case = matrix_case(BACKEND, linear_need(NVFP4, 256, 512, device="sm100"))
    emulation.warm_up(case, [1, 16])
    case.check(3)
    assert tuned == [16, 1]
