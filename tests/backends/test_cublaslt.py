"""The `cublaslt` linear backend. On a CPU, torch's own meta function checks each call, and a formula answers it."""

import pytest
import torch
from torch.nn import functional

from core.api import FP8_BLOCK
from core.backends.torch import core_quant_methods
from core.testing.interpreter import mended_interpreter
from core.testing.kernels import ARCHITECTURE, GPU_TOKEN_COUNTS, ON_GPU, check_quantized_input, linear_need, matrix_case
from core.testing.libraries import from_fp8_blocks

_, BACKEND = core_quant_methods()
REAL = functional.scaled_mm
pytestmark = pytest.mark.skipif(ARCHITECTURE != "sm90", reason="cuBLASLt has these block sizes on sm90 only")


def scaled_mm(**call):
    a, b, a_scales, b_scales = (call[name] for name in ("mat_a", "mat_b", "scale_a", "scale_b"))
    assert len(a) % 8 == 0 and a.is_contiguous() and b.T.is_contiguous()  # cuBLASLt's own demands.
    REAL(**{name: each.to("meta") if isinstance(each, torch.Tensor) else each for name, each in call.items()})
    x = a.float() * a_scales.repeat_interleave(128, dim=1)
    return (x @ from_fp8_blocks(b.T, b_scales.T[:, : len(b) // 128]).T).to(call["output_dtype"])


@pytest.mark.parametrize(("rows", "columns", "bias"), [(256, 512, False), (384, 640, True), (128, 128, False)])
@mended_interpreter()
def test_linears_match_the_formula(monkeypatch, rows, columns, bias):
    if not ON_GPU:
        monkeypatch.setattr(functional, "scaled_mm", scaled_mm)
    case = matrix_case(BACKEND, linear_need(FP8_BLOCK, rows, columns, bias=bias))
    for tokens in GPU_TOKEN_COUNTS if ON_GPU else (0, 1, 18):
        case.check(tokens)
        check_quantized_input(case.run.func.__self__, case, BACKEND.offers[0].takes, tokens, replay=ON_GPU)
