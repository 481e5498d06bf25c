"""The W4A16 GEMV kernel, for steps of one or two tokens. It reads the layout of `kernels.matmul`, without tensor cores.

It converts no weight. A word that is masked down to one nibble in each half is a pair of float16 denormals, which a GPU
multiplies at full speed. A thread scales its inputs to the top of float16's range, so two weights cost one AND and one
FMA. It sums only eight products in float16, which loses far less than quantizing the weights did.
"""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs
from core.api.kernels.tiles import write_tile

_DENORMAL = tl.constexpr(2.0**-24)
"""What a small integer is multiplied by when its bits are read as a float16."""
_SIXTEENTHS = tl.constexpr(0x2C002C00)
"""1/16 as a pair of float16. A code that is masked in the high nibble of a byte is 16 times too large."""
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_LARGEST_INPUT_EXPONENT = tl.constexpr(14)
_ZERO_MASK = tl.constexpr(31)
"""A group's zero point takes five bits, below those of `layout.MAGIC`."""


@triton.jit
def _four(words: tl.tensor) -> tl.tuple:
    """Split a last axis of four."""
    even, odd = tl.split(tl.reshape(words, [words.shape[0], words.shape[1], 2, 2]))
    return tl.split(even)[0], tl.split(odd)[0], tl.split(even)[1], tl.split(odd)[1]


@triton.jit
def _halves(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Return the two 16-bit floats of each word, as float32."""
    low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    return low.to(dtype, bitcast=True).to(tl.float32), high.to(dtype, bitcast=True).to(tl.float32)


@triton.jit
def _paired(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Round two float32 values to a pair of float16."""
    if _INTERPRETED:
        low, high = low.to(tl.float16).to(tl.uint16, bitcast=True), high.to(tl.float16).to(tl.uint16, bitcast=True)
        pairs = low.to(tl.int32) | high.to(tl.int32) << 16
    else:
        pairs = tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [low, high], tl.int32, True, 1)
    return pairs


@triton.jit
def _fma(first: tl.tensor, second: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """Multiply and add pairs of float16."""
    if _INTERPRETED:
        a, b, c = _halves(first, tl.float16), _halves(second, tl.float16), _halves(addend, tl.float16)
        pairs = _paired(a[0] * b[0] + c[0], a[1] * b[1] + c[1])
    else:
        operands = [first, second, addend]
        pairs = tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1)
    return pairs


@triton.jit
def _scaled_inputs(x_ptrs: tl.tensor, starts: tl.tensor, WORDS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Load the inputs of `WORDS` words of each thread.

    Returns them as a tuple of float16 pairs, then their sum, and the power of two that undoes their scaling.
    """
    values: tl.tuple = ()
    largest, total = tl.full(starts.shape, 2.0**-100, tl.float32), tl.zeros(starts.shape, tl.float32)
    for pair in tl.static_range(4 * WORDS):
        pair_ptrs = (x_ptrs + starts).to(tl.pointer_type(tl.int32)) + 4 * pair
        low, high = _halves(tl.load(pair_ptrs, starts + pair // 4 * 32 < COLUMNS, other=0), x_ptrs.dtype.element_ty)
        largest, total = tl.maximum(largest, tl.maximum(tl.abs(low), tl.abs(high))), total + low + high
        values += (low, high)
    exponent = (largest.to(tl.int32, bitcast=True) >> 23) - _LARGEST_INPUT_EXPONENT
    factor = (254 - exponent << 23).to(tl.float32, bitcast=True)
    pairs: tl.tuple = ()
    for pair in tl.static_range(4 * WORDS):
        pairs += (_paired(values[2 * pair] * factor, values[2 * pair + 1] * factor)[:, None],)
    return pairs, total, (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _products(words: tl.tuple, pairs: tl.tuple, FIRST: tl.constexpr) -> tl.tensor:
    """Return the sum of each thread's codes, as denormals, times its scaled inputs, for the words from `FIRST` on."""
    even, odd = tl.zeros_like(words[0]), tl.zeros_like(words[0])
    for pair in tl.static_range(0, len(pairs), 2):
        bits = words[FIRST + pair // 4] >> 4 * (pair % 4)
        even, odd = _fma(bits & 0x000F000F, pairs[pair], even), _fma(bits & 0x00F000F0, pairs[pair + 1], odd)
    low, high = _halves(_fma(odd, tl.full(odd.shape, _SIXTEENTHS, tl.int32), even), tl.float16)
    return low + high


@triton.jit(do_not_specialize=["first_expert"])
def matvec(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    first_expert: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_STEPS: tl.constexpr,
    STEP: tl.constexpr,
    GROUPS: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:
    """Multiply one token, or one token-expert pair, by `BLOCK_ROWS` output features.

    A program loads all its weights into registers before the PDL wait, while earlier kernels are still running. A MoE
    layer's gate-up GEMV must wait first, because it needs the top-k ids. `EVICTION` is the weights' L2 eviction policy.
    """
    if GATED:
        await_inputs()
    first_row, pair, expert, is_local = tl.program_id(0) * BLOCK_ROWS, tl.program_id(1), 0, True
    if experts_ptr is not None:
        expert = tl.load(experts_ptr + pair) - first_expert
        is_local = (expert >= 0) & (expert < EXPERTS)
        expert = tl.where(is_local, expert, 0)

    PADDED_ROWS: tl.constexpr = (ROWS + STEP - 1) // STEP * STEP
    STEPS: tl.constexpr = (COLUMNS + STEP - 1) // STEP
    # Four threads share a step, and each loads one word from every quarter of it, for all the rows.
    thread = tl.arange(0, 4 * BLOCK_STEPS)
    own_step, own_part = thread // 4, thread % 4
    first = tl.cast(expert, tl.int64) * (STEPS * PADDED_ROWS) + first_row
    places = (own_step * PADDED_ROWS)[:, None, None]
    # Without this hint, the compiler would spread the rows of a load over the threads.
    rows, fours = tl.max_contiguous(tl.arange(0, BLOCK_ROWS), 1), tl.arange(0, BLOCK_ROWS * GROUPS // 4)
    word_ptrs = words_ptr + first * 16 + (places + rows[None, :, None]) * 16 + own_part[:, None, None] * 4
    group_ptrs = groups_ptr + first * GROUPS + places * GROUPS + fours[None, :, None] * 4
    inside, four = ((own_step < STEPS) & is_local)[:, None, None], tl.arange(0, 4)
    words = _four(tl.load(word_ptrs + four, inside, other=0, eviction_policy=EVICTION))
    groups = tl.load(group_ptrs + four, inside, other=0, eviction_policy=EVICTION)
    groups = tl.reshape(groups, [4 * BLOCK_STEPS, BLOCK_ROWS, GROUPS])
    if not GATED:
        await_inputs()

    x_ptrs = x_ptr + (pair // TOP_K if GATED else pair) * COLUMNS + 2 * own_part
    totals = tl.zeros([4 * BLOCK_STEPS, BLOCK_ROWS], tl.float32)
    for group in tl.static_range(GROUPS):
        pairs, total, power = _scaled_inputs(x_ptrs, own_step * STEP + group * (STEP // GROUPS), 4 // GROUPS, COLUMNS)
        products = _products(words, pairs, 4 * group // GROUPS) * (power * (1 / _DENORMAL))[:, None]
        bits = tl.sum(tl.where(tl.arange(0, GROUPS) == group, groups, 0), 2)
        scales = bits.to(tl.int16).to(x_ptr.dtype.element_ty, bitcast=True).to(tl.float32)
        totals += (products - (bits >> 16 & _ZERO_MASK).to(tl.float32) * total[:, None]) * scales

    y = tl.sum(totals, 0)
    target = tl.full([1], pair, tl.int64)
    topk_weights = None if shares_ptr is None else tl.load(shares_ptr + target)
    write_tile(y[None, :], out_ptr, target, target >= 0, first_row, bias_ptr, topk_weights, ROWS, GATED)
