"""Test a backend's calls into a kernel library on a machine where the library's kernels cannot run.

A stand-in is a torch function that replaces a library function. Each call is checked against the real signature, and
the stand-in reads its operands in the layout that the kernel does. So a backend gets the right answer only if it
prepares its weights correctly. A stand-in proves nothing about the real kernel.

Nothing here imports a kernel library: a test passes the library's modules in, or names them.
"""

from core.testing.libraries.flashinfer_stand_ins import (
    autotuned_token_counts,
    block_scale_interleave,
    check_trtllm_mla_shapes,
    fp4_quantize,
    interpreted_quantize_fp8,
    mxfp8_quantize,
)
from core.testing.libraries.formulas import from_fp4, from_fp8_blocks, mixture, round_fp4, round_fp8, to_fp4, unswizzle
from core.testing.libraries.sgl_stand_ins import (
    block_scaled_mm,
    sgl_per_token_group_quant_8bit,
    sgl_per_token_quant_fp8,
)
from core.testing.libraries.stand_ins import assert_call_fits, import_without_init, operand, stand_in, stand_in_package

__all__ = [
    "assert_call_fits",
    "autotuned_token_counts",
    "block_scale_interleave",
    "block_scaled_mm",
    "check_trtllm_mla_shapes",
    "fp4_quantize",
    "from_fp4",
    "from_fp8_blocks",
    "import_without_init",
    "interpreted_quantize_fp8",
    "mixture",
    "mxfp8_quantize",
    "operand",
    "round_fp4",
    "round_fp8",
    "sgl_per_token_group_quant_8bit",
    "sgl_per_token_quant_fp8",
    "stand_in",
    "stand_in_package",
    "to_fp4",
    "unswizzle",
]
