"""Triton functions that read stored weights, dequantize FP8 and NVFP4, and quantize activations to FP8."""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs
from core.api.kernels.quantize import quantize_groups

GROUP = tl.constexpr(128)
"""The number of input features that share a scale, in FP8 activations and in `FP8_BLOCK` weights."""


@triton.jit
def stored_rows(rows: tl.tensor, ROWS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """Map a tile's rows, in which gate and up features alternate, to a stored matrix's, which has the gate first."""
    return (rows & 1) * (ROWS // 2) + (rows >> 1) if GATED else rows


@triton.jit
def _widen(bits: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Convert a small float in the top bits of an int16 to `dtype`, exactly.

    Once its fields are shifted to where `dtype` has them, only the exponent bias is wrong, even for subnormals.
    """
    WIDE_EXPONENT: tl.constexpr = 8 if dtype == tl.bfloat16 else 5
    SHIFT: tl.constexpr = WIDE_EXPONENT - EXPONENT
    FIELDS: tl.constexpr = (2 ** (EXPONENT + MANTISSA) - 1) << (15 - WIDE_EXPONENT - MANTISSA)
    REBIAS: tl.constexpr = 2.0 ** (2 ** (WIDE_EXPONENT - 1) - 2 ** (EXPONENT - 1))
    return ((bits >> SHIFT) & (FIELDS - 0x8000)).to(dtype, bitcast=True) * REBIAS


@triton.jit
def decode_e4m3(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert e4m3 values held as bytes to `dtype`. Triton has no e4m3 type before sm89."""
    return _widen(codes.to(tl.int16) << 8, 4, 3, dtype)


@triton.jit
def decode_nvfp4(pairs: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Dequantize packed NVFP4 values. A scaled value has six significant bits, so FP16 and BF16 hold it exactly."""
    bits = pairs.to(tl.int16)
    values = tl.interleave(_widen(bits << 12, 2, 1, dtype), _widen(bits << 8, 2, 1, dtype))
    blocks = tl.reshape(values, [scales.shape[0], scales.shape[1], 16]) * decode_e4m3(scales, dtype)[:, :, None]
    return tl.reshape(blocks, values.shape)


@triton.jit(do_not_specialize=["groups"])
def quantize(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    groups: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Quantize activations to e4m3, with one scale per token and group. A program handles `BLOCK` groups."""
    await_inputs(BRIEF=True)
    PER_TOKEN: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP
    group = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    columns = (group % PER_TOKEN * GROUP)[:, None] + tl.arange(0, GROUP)[None, :]
    offsets = (group // PER_TOKEN).to(tl.int64)[:, None] * COLUMNS + columns
    inside = (group < groups)[:, None] & (columns < COLUMNS)
    codes, scales = quantize_groups(tl.load(x_ptr + offsets, inside, other=0.0).to(tl.float32))
    tl.store(codes_ptr + offsets, codes, inside)
    tl.store(scales_ptr + group, scales, group < groups)
