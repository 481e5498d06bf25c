"""The W4A16 GEMV kernel, for steps of one or two tokens. It reads the layout of `kernels.matmul`, without tensor cores.

It converts no weight. A word that is masked down to one nibble is a valid float32, a denormal, which a GPU multiplies
at full speed. The inputs are scaled up by the matching power of two, so a weight costs one AND and one FMA.
"""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs
from core.api.kernels.tiles import write_tile

_INPUT_SCALE = tl.constexpr(2.0**96)
"""What an input is multiplied by, for the lowest nibble. Inputs up to 2**32 stay finite."""
_OUTPUT_SCALE = tl.constexpr(2.0 ** (149 - 96))
"""Undoes that scale and the denormals' own: an integer below 2**24, read as a float32, is itself times 2**-149."""
_ZERO_MASK, _ZERO_SCALE = tl.constexpr(31 << 16), tl.constexpr(2.0 ** (96 - 16))
"""A group's zero point takes five bits from bit 16, below those of `layout.MAGIC`. It is multiplied likewise."""


@triton.jit
def _add_nibble(products: tl.tensor, words: tl.tensor, x: tl.tensor, NIBBLE: tl.constexpr) -> tl.tensor:
    SHIFT: tl.constexpr = 8 if NIBBLE >= 6 else 0  # The two highest nibbles would reach the exponent.
    POSITION: tl.constexpr = 4 * NIBBLE - SHIFT
    codes = (words >> SHIFT & 15 << POSITION).to(tl.float32, bitcast=True)
    return products + codes * (x * (_INPUT_SCALE / 2**POSITION))[:, None]


@triton.jit
def _add_word(
    products: tl.tensor, inputs: tl.tensor, words: tl.tensor, x_ptrs: tl.tensor, inside: tl.tensor
) -> tl.tuple:
    """Add one word of each row and thread, times its eight inputs, to `products`. Add those inputs to `inputs`."""
    for pair in tl.static_range(4):
        both = tl.load(x_ptrs[:, None] + (pair * 8 + tl.arange(0, 2))[None, :], inside[:, None], other=0.0)
        halves = tl.split(both.to(tl.float32))
        for half in tl.static_range(2):
            products = _add_nibble(products, words, halves[half], pair + 4 * half)
            inputs += halves[half]
    return products, inputs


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
) -> None:
    """Multiply one token, or one token-expert pair, by `BLOCK_ROWS` output features.

    A program loads all its weights into registers before the PDL wait, while earlier kernels are still running. A MoE
    layer's gate-up GEMV must wait first, because it needs the top-k ids.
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
    # Without this hint, the compiler would spread the rows of the groups' load over the threads.
    rows = tl.max_contiguous(tl.arange(0, BLOCK_ROWS), 1)
    first = tl.cast(expert, tl.int64) * (STEPS * PADDED_ROWS) + first_row
    places = (own_step * PADDED_ROWS)[:, None] + rows[None, :]
    word_ptrs = words_ptr + first * 16 + (places * 16 + own_part[:, None] * 4)[:, :, None] + tl.arange(0, 4)
    group_ptrs = groups_ptr + first * GROUPS + places * GROUPS
    weights: tl.tuple = ()
    groups: tl.tuple = ()
    for step in tl.static_range(0, STEPS, BLOCK_STEPS):
        inside = ((own_step < STEPS - step) & is_local)[:, None]
        weights += (tl.load(word_ptrs + step * PADDED_ROWS * 16, inside[:, :, None], other=0),)
        for group in tl.static_range(GROUPS):
            groups += (tl.load(group_ptrs + (step * PADDED_ROWS * GROUPS + group), inside, other=0),)
    if not GATED:
        await_inputs()

    x_ptr += (pair // TOP_K if GATED else pair) * COLUMNS
    totals = tl.zeros(places.shape, tl.float32)
    for block in tl.static_range(len(weights)):
        even, odd = tl.split(tl.reshape(weights[block], [4 * BLOCK_STEPS, BLOCK_ROWS, 2, 2]))
        quarters = tl.split(even)[0], tl.split(odd)[0], tl.split(even)[1], tl.split(odd)[1]
        for group in tl.static_range(GROUPS):
            bits = groups[block * GROUPS + group]
            products, inputs = tl.zeros_like(totals), tl.zeros(thread.shape, tl.float32)
            for quarter in tl.static_range(4 * group // GROUPS, 4 * (group + 1) // GROUPS):
                start = (block * BLOCK_STEPS + own_step) * STEP + quarter * 32
                x_ptrs = x_ptr + start + 2 * own_part
                products, inputs = _add_word(products, inputs, quarters[quarter], x_ptrs, start < COLUMNS)
            zeros = (bits & _ZERO_MASK).to(tl.float32, bitcast=True)
            scales = bits.to(tl.int16).to(x_ptr.dtype.element_ty, bitcast=True).to(tl.float32)
            totals += (products - zeros * (inputs * _ZERO_SCALE)[:, None]) * scales

    y = tl.sum(totals, 0) * _OUTPUT_SCALE
    target = tl.full([1], pair, tl.int64)
    topk_weights = None if shares_ptr is None else tl.load(shares_ptr + target)
    write_tile(y[None, :], out_ptr, target, target >= 0, first_row, bias_ptr, topk_weights, ROWS, GATED)
