"""Test one kernel without an engine: describe a layer, build the backend's kernel for it, and check the result.

Kernels run on the GPU if there is one, and in Triton's interpreter otherwise.
"""

from core.kernel_checks.gemm.quantized_input import check_quantized_input
from core.testing.kernels.attention import check_every_size, run_without_tokens
from core.testing.kernels.building import (
    ARCHITECTURE,
    DEVICE,
    GPU_TOKEN_COUNTS,
    HALF,
    ON_GPU,
    attention_need,
    context,
    installed_format,
    linear_need,
    make_kernel,
    matrix_case,
    mla_need,
    moe_need,
    offer_for,
    recurrent_need,
)
from core.testing.kernels.compilation import SHARED_MEMORY_KIB, assert_compiles
from core.testing.kernels.uneven import uneven_case

__all__ = [
    "ARCHITECTURE",
    "DEVICE",
    "GPU_TOKEN_COUNTS",
    "HALF",
    "ON_GPU",
    "SHARED_MEMORY_KIB",
    "assert_compiles",
    "attention_need",
    "check_every_size",
    "check_quantized_input",
    "context",
    "installed_format",
    "linear_need",
    "make_kernel",
    "matrix_case",
    "mla_need",
    "moe_need",
    "offer_for",
    "recurrent_need",
    "run_without_tokens",
    "uneven_case",
]
