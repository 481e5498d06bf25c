"""The Triton linear backend, against a float32 formula."""

import pytest

from core.api import FP8_BLOCK, NVFP4, UNQUANTIZED
from core.backends.triton import gemm
from core.testing.interpreter import mended_interpreter
from core.testing.kernels import ARCHITECTURE, GPU_TOKEN_COUNTS, ON_GPU, check_quantized_input, linear_need, matrix_case
from tests.support.formats import FORMATS

(BACKEND,) = gemm.core_quant_methods()
QUANTIZED = [name for name in FORMATS if name != UNQUANTIZED]


@pytest.mark.parametrize(
    ("field", "rows", "columns", "tokens"), [("splits", 72, 2048, 17), ("span", 1000, 16, 1000), ("band", 72, 144, 600)]
)
@mended_interpreter()
def test_every_way_to_partition_the_work(field, rows, columns, tokens):
    case = matrix_case(BACKEND, linear_need(FP8_BLOCK, rows, columns))
    kernel = case.run.func.__self__
    if not ON_GPU:  # A GPU has more SMs, so it takes the larger sizes below to partition the work.
        assert getattr(kernel._by_size[(tokens - 1).bit_length()].tile, field) > 1
    for _ in range(2):  # Split-K must leave its counters at zero.
        case.check(tokens)


@mended_interpreter()
def test_the_tiled_gemm_takes_a_quantized_input_and_the_gemv_does_not():
    case = matrix_case(BACKEND, linear_need(FP8_BLOCK, 72, 272, bias=True))
    kernel = case.run.func.__self__
    assert [kernel.takes_quantized(tokens) for tokens in (1, 17, 18)] == [False, True, True]
    for tokens in (17, 18):
        check_quantized_input(kernel, case, "fp8_row_major", tokens, replay=ON_GPU)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("weight_format", "rows", "columns", "device"),
    [
        *((name, 2112, 7168, ARCHITECTURE) for name in QUANTIZED),
        (FP8_BLOCK, 2112, 7168, "sm80"),
        (FP8_BLOCK, 7168, 256, ARCHITECTURE),
    ],
)
def test_deepseeks_layers_at_every_size_and_in_a_graph(weight_format, rows, columns, device):
    case = matrix_case(BACKEND, linear_need(weight_format, rows, columns, device=device))
    for tokens in GPU_TOKEN_COUNTS:
        case.check(tokens)
    for tokens in (1, 17):
        case.check(tokens, replay=True)


def launch_every_variant(architecture):
    for weight_format in (FP8_BLOCK, NVFP4):
        case = matrix_case(BACKEND, linear_need(weight_format, 256, 1024, device=architecture, dtype="bfloat16"))
        for tokens in (1, 32, 64, 4099):
            case.run(*case.inputs(tokens))
