"""The Triton W4A16 GEMM kernel, `x @ w.T`, for linear layers and grouped experts.

`ROWS` are the weight's output features (N), and `COLUMNS` its input features (K). The weights are the left operand,
which tensor cores read from registers. On Hopper they are dequantized there, so only packed words pass through shared
memory.
"""

import torch
import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs, await_inputs_only, launch_next
from core.api.kernels.tiles import add_splits, await_dot, find_tile, tile_pairs, write_tile
from core_quant_int4.layout import MAGIC

_FLOAT16_MAGIC = tl.constexpr(MAGIC[torch.float16])
_BFLOAT16_MAGIC = tl.constexpr(MAGIC[torch.bfloat16])
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _pair(words: tl.tensor, PAIR: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Extract nibbles `PAIR` and `PAIR + 4` of each word, as 16-bit floats with the dtype's `layout.MAGIC` added."""
    MAGICS: tl.constexpr = (_BFLOAT16_MAGIC if dtype == tl.bfloat16 else _FLOAT16_MAGIC) * 0x10001
    bits = words >> 4 * PAIR
    if _INTERPRETED:
        bits = bits & 0x000F000F | MAGICS
    else:  # The same computation in one instruction, where the compiler would emit two.
        operands = [bits, tl.full(bits.shape, MAGICS, tl.int32)]
        bits = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, 0x000F000F, $2, 0xEA;", "=r,r,r", operands, tl.int32, True, 1
        )
    return tl.join(bits.to(tl.int16), (bits >> 16).to(tl.int16)).to(dtype, bitcast=True)


@triton.jit
def _decode(words: tl.tensor, groups: tl.tensor, dtype: tl.constexpr, SCALED: tl.constexpr = True) -> tl.tensor:
    """Dequantize packed words to a `[rows, STEP]` tile. The reshapes only rename registers, and move no data.

    Without `SCALED`, it only subtracts the zero points.
    """
    ROWS: tl.constexpr = words.shape[0]
    STEP: tl.constexpr = words.shape[1] * 8
    even = tl.join(_pair(words, 0, dtype), _pair(words, 2, dtype))
    odd = tl.join(_pair(words, 1, dtype), _pair(words, 3, dtype))
    by_thread = tl.reshape(tl.join(even, odd), [ROWS, 4, 4, 2, 4])
    codes = tl.reshape(tl.permute(by_thread, [0, 2, 4, 1, 3]), [ROWS, STEP])
    spread = tl.broadcast_to(groups[:, :, None], [ROWS, groups.shape[1], STEP // groups.shape[1]])
    bits = tl.reshape(spread, [ROWS, STEP])
    codes -= (bits >> 16).to(tl.int16).to(dtype, bitcast=True)
    return codes * bits.to(tl.int16).to(dtype, bitcast=True) if SCALED else codes


@triton.jit(do_not_specialize=["count", "first_expert"])
def matmul(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    count: tl.tensor,
    tiles_ptr: tl.tensor,
    order_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    first_expert: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    GROUPS: tl.constexpr,
    GATHERED: tl.constexpr,
    SPLITS: tl.constexpr,
    BAND: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Compute one tile of tokens against one tile of output features, over one split-K range.

    `GROUPS` is the number of quantization groups per `STEP`. With `GATHERED`, the input is the output of `gather`.
    """
    await_inputs_only()
    tile = tl.program_id(1) * BAND + tl.program_id(0) % BAND
    expert, start, stop = find_tile(tile, count, tiles_ptr, order_ptr, first_expert, EXPERTS, BLOCK_TOKENS)
    if start >= stop:
        return
    live, pairs, sources, targets = tile_pairs(start, stop, order_ptr, TOP_K, GATED, BLOCK_TOKENS)
    if GATHERED:
        sources = (start + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)
    topk_weights = None if shares_ptr is None else tl.load(shares_ptr + pairs, live)

    PADDED_ROWS: tl.constexpr = (ROWS + STEP - 1) // STEP * STEP
    STEPS: tl.constexpr = (COLUMNS + STEP - 1) // STEP
    first_row, first_step = tl.program_id(0) // BAND * BLOCK_ROWS, tl.program_id(2) * (STEPS // SPLITS)
    rows = ((expert * STEPS + first_step).to(tl.int64) * PADDED_ROWS + first_row + tl.arange(0, BLOCK_ROWS))[:, None]
    word_ptrs = words_ptr + rows * 16 + tl.arange(0, 16)[None, :]
    # Load a single group twice. Otherwise the compiler swaps the halves of every pair, and then swaps them back.
    group_ptrs = groups_ptr + rows * GROUPS + (tl.arange(0, GROUPS) if GROUPS > 1 else tl.arange(0, 2) // 2)[None, :]
    columns = first_step * STEP + tl.arange(0, STEP)[None, :]
    x_ptrs = x_ptr + sources[:, None] * COLUMNS + columns
    total = tl.zeros([BLOCK_ROWS, BLOCK_TOKENS], tl.float32)
    for turn in tl.range(STEPS // SPLITS // UNROLL, num_stages=STAGES):
        for part in tl.static_range(UNROLL):
            step = turn * UNROLL + part
            inside = live[:, None] if COLUMNS % STEP == 0 else live[:, None] & (columns < COLUMNS - step * STEP)
            x = tl.load(x_ptrs + step * STEP, inside, other=0.0)
            words = tl.load(word_ptrs + step * (PADDED_ROWS * 16))
            groups = tl.load(group_ptrs + step * (PADDED_ROWS * GROUPS))
            if GROUPS == 1 and BLOCK_TOKENS <= 32:  # There are then fewer products to scale than weights.
                scales = tl.split(groups)[0].to(tl.int16).to(x.dtype, bitcast=True).to(tl.float32)
                total += tl.dot(_decode(words, groups, x.dtype, SCALED=False), x.T) * scales[:, None]
            else:
                total = await_dot(tl.dot(_decode(words, groups, x.dtype), x.T, total))
    launch_next()

    y, keep = total.T, live
    if SPLITS > 1:
        y, is_last = add_splits(y, live, parts_ptr, arrivals_ptr, SPLITS)
        keep &= is_last
    write_tile(y, out_ptr, targets, keep, first_row, bias_ptr, topk_weights, ROWS, GATED)


@triton.jit
def expand(
    words_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Dequantize one step of `BLOCK_ROWS` output features into a `[ROWS, COLUMNS]` matrix."""
    await_inputs()
    PADDED_ROWS: tl.constexpr = (ROWS + STEP - 1) // STEP * STEP
    step, rows = tl.program_id(1), (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    words = tl.load(words_ptr + (step * PADDED_ROWS + rows) * 16 + tl.arange(0, 16)[None, :])
    groups = tl.load(groups_ptr + (step * PADDED_ROWS + rows) * GROUPS + tl.arange(0, GROUPS)[None, :])
    columns = step * STEP + tl.arange(0, STEP)[None, :]
    weights = _decode(words, groups, out_ptr.dtype.element_ty)
    tl.store(out_ptr + rows * COLUMNS + columns, weights, (rows < ROWS) & (columns < COLUMNS))


@triton.jit(do_not_specialize=["count", "first_expert"])
def gather(
    x_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    tiles_ptr: tl.tensor,
    order_ptr: tl.tensor,
    first_expert: tl.tensor,
    COLUMNS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Copy each tile's inputs to consecutive rows, permuting the input features to match its act-order weights."""
    await_inputs(BRIEF=True)
    expert, start, stop = find_tile(tl.program_id(1), count, tiles_ptr, order_ptr, first_expert, EXPERTS, BLOCK_TOKENS)
    if start < stop:
        live, _pairs, sources, _targets = tile_pairs(start, stop, order_ptr, TOP_K, GATED, BLOCK_TOKENS)
        columns = tl.program_id(0) * STEP + tl.arange(0, STEP)
        chosen = tl.load(columns_ptr + expert * COLUMNS + columns, columns < COLUMNS, other=0)
        inside = live[:, None] & (columns < COLUMNS)[None, :]
        x = tl.load(x_ptr + sources[:, None] * COLUMNS + chosen[None, :], inside)
        targets = (start + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)
        tl.store(out_ptr + targets[:, None] * COLUMNS + columns[None, :], x, inside)
