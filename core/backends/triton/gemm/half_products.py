"""Dot products of e4m3 weights with bfloat16 inputs in pairs of float16, for the GEMV kernel on Hopper and later.

Converting each weight to float32 takes more instructions than a GPU can issue while it reads FP8 at full speed. A
thread instead scales its sixteen inputs into float16's range, and multiplies two weights at a time. It sums only eight
products in float16, which loses less than rounding the output to bfloat16 does.
"""

import triton
import triton.language as tl

_EXPONENT = tl.constexpr(0x7F800000)
_HEADROOM = tl.constexpr(5)
"""The magnitudes of eight inputs are scaled to sum to under 2 ** (this + 1). Times 448, that fits float16."""
_ADD_MAGNITUDES = tl.constexpr("{ .reg .b32 a; abs.bf16x2 a, $1; add.rn.bf16x2 $0, a, $2; }")
_SCALE_TO_FLOAT16 = tl.constexpr(
    "{ .reg .b32 y, l, h; mul.rn.bf16x2 y, $1, $2; shl.b32 l, y, 16; and.b32 h, y, 0xFFFF0000; "
    "cvt.rn.f16x2.f32 $0, h, l; }"
)
_ADD_FOUR_PRODUCTS = tl.constexpr(
    "{ .reg .b16 l, h; .reg .b32 a, b, c; mov.b32 {l, h}, $1; cvt.rn.f16x2.e4m3x2 a, l; cvt.rn.f16x2.e4m3x2 b, h; "
    "fma.rn.f16x2 c, a, $2, $4; fma.rn.f16x2 $0, b, $3, c; }"
)


@triton.jit
def _by_thread(words: tl.tensor) -> tl.tuple:
    """Split `[rows, 4 * threads]` into the four words that each thread loaded."""
    even, odd = tl.split(tl.reshape(words, [words.shape[0], words.shape[1] // 4, 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def half_thread_sums(words: tl.tensor, x_ptr: tl.tensor, start: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Return each thread's float32 dot product for each row. `words` holds the weights from column `start` on."""
    index = tl.arange(0, words.shape[1])[None, :]
    # Load the inputs in the shape of the weights, so that each thread gets those for its own.
    offsets = tl.broadcast_to(start // 2 + index // 4 * 8 + index % 4, words.shape)
    pair_ptrs, inside = x_ptr.to(tl.pointer_type(tl.int32)) + offsets, offsets < COLUMNS // 2
    pairs = _by_thread(tl.load(pair_ptrs, inside, other=0)) + _by_thread(tl.load(pair_ptrs + 4, inside, other=0))

    bounds = tl.zeros_like(pairs[0])
    for pair in tl.static_range(8):
        bounds = tl.inline_asm_elementwise(_ADD_MAGNITUDES, "=r,r,r", [pairs[pair], bounds], tl.int32, True, 1)
    exponent = tl.maximum(bounds & _EXPONENT, bounds << 16 & _EXPONENT) >> 23
    exponent = tl.minimum(tl.maximum(exponent - _HEADROOM, 1), 253)
    factors = (254 - exponent << 7) * 0x10001

    weights, sums = _by_thread(words), tl.zeros_like(bounds)
    for word in tl.static_range(4):
        low = tl.inline_asm_elementwise(_SCALE_TO_FLOAT16, "=r,r,r", [pairs[2 * word], factors], tl.int32, True, 1)
        high = tl.inline_asm_elementwise(_SCALE_TO_FLOAT16, "=r,r,r", [pairs[2 * word + 1], factors], tl.int32, True, 1)
        operands = [weights[word], low, high, sums]
        sums = tl.inline_asm_elementwise(_ADD_FOUR_PRODUCTS, "=r,r,r,r,r", operands, tl.int32, True, 1)
    low, high = sums.to(tl.int16).to(tl.float16, bitcast=True), (sums >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    return (low.to(tl.float32) + high.to(tl.float32)) * (exponent << 23).to(tl.float32, bitcast=True)
