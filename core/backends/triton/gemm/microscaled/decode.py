"""Triton functions that turn the words of `layout` into 16-bit floats, two to a register.

If a small float's fields are moved to where a 16-bit float has them, the result is its value times a power of two, even
for subnormals. So a pair takes two or three bit operations, and one multiplication by its scale.

A decoder takes a tuple of planes, each `[..., 512]`, and their scales `[..., 32]`. It returns the four pairs of each
thread's scale block and row, as a tuple of int32 `[..., 512]`.
"""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_BOTH_HALVES = tl.constexpr(0x10001)


@triton.jit
def halves(pairs: tl.tensor) -> tl.tensor:
    """Split 32-bit words into their low and high int16, along a new last axis."""
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))


@triton.jit
def _keep(words: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """Keep the bits of `MASK` in both halves of each word."""
    return words & tl.full([], MASK * _BOTH_HALVES, tl.uint32)


@triton.jit
def _spread_scales(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return the bits of the scale of each word of a plane."""
    FIELD: tl.constexpr = 0x7F80 if dtype == tl.bfloat16 else 0x7C00
    own = halves(tl.join(_keep(words, FIELD), _keep(words << 8 | words >> 24, FIELD)))
    DOWN: tl.constexpr = words.shape[0]
    ACROSS: tl.constexpr = words.shape[1]
    by_thread = tl.broadcast_to(tl.reshape(own, [DOWN, ACROSS, 32, 1, 4]), [DOWN, ACROSS, 32, 4, 4])
    return tl.reshape(by_thread, [DOWN, ACROSS, 512])


@triton.jit
def _interpreted_product(bits: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Multiply the low halves of `bits` in Triton's interpreter, which has no PTX and no bfloat16 arithmetic."""
    if dtype == tl.bfloat16:
        product = (bits << 16).to(tl.float32, bitcast=True) * (scales.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        bits = product.to(tl.uint32, bitcast=True) >> 16
    else:
        product = bits.to(tl.uint16).to(dtype, bitcast=True) * scales.to(dtype, bitcast=True)
        bits = product.to(tl.uint16, bitcast=True).to(tl.uint32)
    return bits


@triton.jit
def _scaled(pairs: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Multiply both halves of each word by its scale, in one instruction."""
    if _INTERPRETED:
        pairs = _interpreted_product(pairs, scales, dtype) | _interpreted_product(pairs >> 16, scales, dtype) << 16
    else:
        # Ampere has no bfloat16 multiplication, so add a negative zero.
        PTX: tl.constexpr = (
            "{ .reg .b32 s, z; mov.b32 s, {$2, $2}; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, s, z; }"
            if dtype == tl.bfloat16
            else "{ .reg .b32 s; mov.b32 s, {$2, $2}; mul.rn.f16x2 $0, $1, s; }"
        )
        pairs = tl.inline_asm_elementwise(PTX, "=r,r,h", [pairs, scales], tl.uint32, is_pure=True, pack=1)
    return pairs


@triton.jit
def _scaled_fp4(bits: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Finish a pair whose signs are at bit 15 and whose magnitudes are at bits 6 to 8, as bfloat16 has them."""
    pairs = _keep(bits, 0x81C0)
    if dtype == tl.float16:
        pairs = _keep(pairs * 9, 0x8E00)  # This adds a copy that is three bits higher.
    return _scaled(pairs, scales, dtype)


@triton.jit
def mxfp4(planes: tl.tuple, scale_words: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Decode MXFP4. From its highest bit, a half word is `s0 s3 s2 s1 m3 m0 m1 m2`: signs, and three-bit magnitudes."""
    words, scales = planes[0], _spread_scales(scale_words, dtype)
    # One multiplication shifts the sign by two and the magnitude by six. Its other terms stay clear of both.
    third = _keep(words, 0x2007) * (4 + 64)
    fourth = _keep(words << 1, 0x8000) | _keep(words >> 3, 0x01C0)
    return (
        _scaled_fp4(words, scales, dtype),
        _scaled_fp4(words << 3, scales, dtype),
        _scaled_fp4(third, scales, dtype),
        _scaled_fp4(fourth, scales, dtype),
    )


@triton.jit
def _scaled_fp8(bits: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Decode the pair in the high bytes of each word's halves."""
    SHIFT: tl.constexpr = 4 if dtype == tl.bfloat16 else 1
    return _scaled(_keep(bits, 0x8000) | _keep(bits >> SHIFT, 0x7F00 >> SHIFT), scales, dtype)


@triton.jit
def mxfp8(planes: tl.tuple, scale_words: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Decode MXFP8. A word of each plane holds two pairs, the first in its high bytes."""
    scales = _spread_scales(scale_words, dtype)
    return (
        _scaled_fp8(planes[0], scales, dtype),
        _scaled_fp8(planes[0] << 8, scales, dtype),
        _scaled_fp8(planes[1], scales, dtype),
        _scaled_fp8(planes[1] << 8, scales, dtype),
    )
