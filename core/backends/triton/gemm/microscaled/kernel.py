"""The GEMM kernel, `x @ w.T`, for weights in the chunks of `layout`. A decoder from `decode` gives them their meaning.

`ROWS` are the weight's output features (N), and `COLUMNS` its input features (K).
"""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs_only, launch_next, prefetch
from core.api.kernels.tiles import add_splits, await_dot, find_tile, tile_pairs, write_tile
from core.backends.triton.gemm.microscaled import layout
from core.backends.triton.gemm.microscaled.decode import halves

_CHUNK = tl.constexpr(layout.CHUNK)
_PLANE_WORDS = tl.constexpr(layout.PLANE_WORDS)
_SCALE_WORDS = tl.constexpr(layout.SCALE_WORDS)
_FEWEST_WGMMA_TOKENS = tl.constexpr(16)


@triton.jit
def _as_operand(pairs: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """Arrange decoded pairs as the left operand of a dot. This only renames registers, and moves no data.

    A thread's two rows are eight apart in the operand, though adjacent in the matrix. `_as_outputs` undoes that.
    """
    DOWN: tl.constexpr = pairs[0].shape[0]
    ACROSS: tl.constexpr = pairs[0].shape[1]
    values = halves(tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))).to(dtype, bitcast=True)
    # [chunk down, chunk across, warp, two rows, thread, block, row, pair, half]
    values = tl.reshape(values, [DOWN, ACROSS, 4, 8, 4, 2, 2, 4, 2])
    return tl.reshape(tl.permute(values, [0, 2, 6, 3, 1, 5, 7, 4, 8]), [DOWN * _CHUNK, ACROSS * _CHUNK])


@triton.jit
def _regrouped(operand: tl.tensor) -> tl.tensor:
    """Reorder an operand's input features, so that a thread's two pairs of every sixteen are adjacent.

    Triton's `mma.sync` path takes them so. Applied to both operands, this leaves the product as it is, and saves
    shuffling the weights between threads.
    """
    by_pair = tl.reshape(operand, [operand.shape[0], operand.shape[1] // 16, 2, 4, 2])
    return tl.reshape(tl.permute(by_pair, [0, 1, 3, 2, 4]), operand.shape)


@triton.jit
def _as_outputs(total: tl.tensor) -> tl.tensor:
    """Turn the dot's result into `[tokens, output features]`, with the features in the matrix's order."""
    ROWS: tl.constexpr = total.shape[0]
    TOKENS: tl.constexpr = total.shape[1]
    return tl.reshape(tl.permute(tl.reshape(total, [ROWS // 16, 2, 8, TOKENS]), [3, 0, 2, 1]), [TOKENS, ROWS])


@triton.jit
def _multiply(
    x_ptrs: tl.tensor,
    live: tl.tensor,
    chunk_ptrs: tl.tensor,
    first_step: tl.tensor,
    steps: tl.tensor,
    DECODE: tl.constexpr,
    PLANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Multiply the tokens at `x_ptrs` by the rows of chunks that start at `chunk_ptrs`, for `steps` steps."""
    CHUNK_WORDS: tl.constexpr = PLANES * _PLANE_WORDS + _SCALE_WORDS
    dtype: tl.constexpr = x_ptrs.dtype.element_ty
    chunk_ptrs = chunk_ptrs[:, None, None] + (tl.arange(0, STEP // _CHUNK) * CHUNK_WORDS)[None, :, None]
    word_ptrs = chunk_ptrs + tl.arange(0, _PLANE_WORDS)[None, None, :]
    scale_ptrs = chunk_ptrs + PLANES * _PLANE_WORDS + tl.arange(0, _SCALE_WORDS)[None, None, :]
    columns = first_step * STEP + tl.arange(0, STEP)[None, :]
    x_ptrs = x_ptrs[:, None] + columns
    total = tl.zeros([chunk_ptrs.shape[0] * _CHUNK, live.shape[0]], tl.float32)
    for step in tl.range(steps, num_stages=STAGES):
        inside = live[:, None] if COLUMNS % STEP == 0 else live[:, None] & (columns < COLUMNS - step * STEP)
        x = tl.load(x_ptrs + step * STEP, inside, other=0.0)
        offset = step * (STEP // _CHUNK * CHUNK_WORDS)
        planes: tl.tuple = ()
        for plane in tl.static_range(PLANES):
            planes += (tl.load(word_ptrs + offset + plane * _PLANE_WORDS),)
        weights = _as_operand(DECODE(planes, tl.load(scale_ptrs + offset), dtype), dtype)
        if tl.target_info.cuda_capability_geq(9) and live.shape[0] >= _FEWEST_WGMMA_TOKENS:
            total = await_dot(tl.dot(weights, x.T, total))
        else:
            total = tl.dot(_regrouped(weights), _regrouped(x).T, total)
    return _as_outputs(total)


@triton.jit(do_not_specialize=["count", "first_expert"])
def matmul(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    count: tl.tensor,
    tiles_ptr: tl.tensor,
    order_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    first_expert: tl.tensor,
    DECODE: tl.constexpr,
    PLANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
    BAND: tl.constexpr,
    HALVINGS: tl.constexpr,
) -> None:
    """Compute one tile of tokens against one tile of output features, over one split-K range.

    A MoE layer's first GEMM, which has an `ACTIVATION`, must wait for the routing. The down GEMM starts after that
    wait, so like a linear layer it can find its weights while its inputs are being computed.
    """
    IS_FIRST: tl.constexpr = ACTIVATION != ""
    if IS_FIRST:
        await_inputs_only()
    tile = tl.program_id(1) * BAND + tl.program_id(0) % BAND
    expert, start, stop = find_tile(tile, count, tiles_ptr, order_ptr, first_expert, EXPERTS, BLOCK_TOKENS)

    CHUNK_WORDS: tl.constexpr = PLANES * _PLANE_WORDS + _SCALE_WORDS
    DOWN: tl.constexpr = (ROWS + _CHUNK - 1) // _CHUNK
    ACROSS: tl.constexpr = (COLUMNS + _CHUNK - 1) // _CHUNK
    STEPS: tl.constexpr = (COLUMNS + STEP - 1) // STEP
    SPLIT_STEPS: tl.constexpr = (STEPS + SPLITS - 1) // SPLITS
    first_row = tl.program_id(0) // BAND * BLOCK_ROWS
    first_step = 0 if SPLITS == 1 else tl.program_id(2) * SPLIT_STEPS
    steps = STEPS if SPLITS == 1 else tl.minimum(SPLIT_STEPS, STEPS - first_step)
    first_chunk = first_step * (STEP // _CHUNK)
    words_ptr = words_ptr.to(tl.pointer_type(tl.uint32))
    words_ptr += (tl.cast(expert, tl.int64) * (DOWN * ACROSS) + first_chunk) * CHUNK_WORDS
    if not IS_FIRST:
        await_inputs_only()

    # A tile that reaches past the last output feature repeats the last chunks, and does not store their products.
    downs = tl.minimum(first_row // _CHUNK + tl.arange(0, BLOCK_ROWS // _CHUNK), DOWN - 1)
    chunk_ptrs = words_ptr + downs * (ACROSS * CHUNK_WORDS)
    if bias_ptr is not None:
        bias_ptr += expert * ROWS
        if start < stop:
            prefetch(bias_ptr + downs * _CHUNK)
    # An expert's last tile is seldom full, so the code is compiled for narrower tiles too, and one of them runs.
    for halving in tl.static_range(HALVINGS + 1):
        filled = tl.minimum(stop - start, BLOCK_TOKENS)
        if (filled <= BLOCK_TOKENS >> halving) & (filled > (0 if halving == HALVINGS else BLOCK_TOKENS >> halving + 1)):
            live, pairs, sources, targets = tile_pairs(start, stop, order_ptr, TOP_K, IS_FIRST, BLOCK_TOKENS >> halving)
            factor = tl.load(factors_ptr + expert)
            x_ptrs = x_ptr + sources * COLUMNS
            y = _multiply(x_ptrs, live, chunk_ptrs, first_step, steps, DECODE, PLANES, COLUMNS, STEP, STAGES)
            launch_next()
            topk_weights = None if shares_ptr is None else tl.load(shares_ptr + pairs, live)
            if SPLITS > 1:
                y, is_last = add_splits(y, live, parts_ptr, arrivals_ptr, SPLITS)
                live &= is_last
            write_tile(
                y * factor, out_ptr, targets, live, first_row, bias_ptr, topk_weights, ROWS, GATED, ACTIVATION, LIMIT
            )
