"""The tiled GEMM kernel, `x @ w.T`, for linear layers and grouped experts in every built-in weight format.

`rows` are the weight's output features (N), and `columns` its input features (K). The pointer types select the format:
e4m3 weights are multiplied with e4m3 activations, int8 holds e4m3 values to be dequantized, and uint8 holds pairs of
NVFP4 values.
"""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs_only, launch_next
from core.api.kernels.tiles import add_splits, await_dot, find_tile, tile_pairs, write_tile
from core.backends.triton.gemm.numerics import GROUP, decode_e4m3, decode_nvfp4, stored_rows


@triton.jit
def _load(
    row_ptrs: tl.tensor, live: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    columns = start + tl.arange(0, BLOCK)[None, :]
    inside = live[:, None] if WIDTH % BLOCK == 0 else live[:, None] & (columns < WIDTH)
    return tl.load(row_ptrs[:, None] + columns, inside, other=0.0)


@triton.jit(do_not_specialize=["count", "first_expert"])
def matmul(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    w_ptr: tl.tensor,
    block_scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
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
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    SPAN: tl.constexpr,
    BAND: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Compute one tile of tokens against `SPAN` tiles of output features, over one split-K range.

    With an `ACTIVATION`, this is a MoE layer's first GEMM: it reads tokens, and writes token-expert pairs in expert
    order. The down GEMM reads those, and writes its output in pair order. If `GATED`, a tile takes gate and up
    features in turn.
    """
    await_inputs_only()
    tile = tl.program_id(1) * BAND + tl.program_id(0) % BAND
    expert, start, stop = find_tile(tile, count, tiles_ptr, order_ptr, first_expert, EXPERTS, BLOCK_TOKENS)
    if start >= stop:
        return
    live, pairs, sources, targets = tile_pairs(start, stop, order_ptr, TOP_K, ACTIVATION != "", BLOCK_TOKENS)
    topk_weights = None if shares_ptr is None else tl.load(shares_ptr + pairs, live)
    if bias_ptr is not None:
        bias_ptr += expert * ROWS

    dtype: tl.constexpr = out_ptr.dtype.element_ty
    NVFP4: tl.constexpr = w_ptr.dtype.element_ty == tl.uint8
    GROUPS: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP
    STEPS: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS // SPLITS
    TOKEN_AXIS: tl.constexpr = 1 if TRANSPOSED else 0
    FOLD: tl.constexpr = 2 if GATED else 1
    for turn in tl.range(SPAN, flatten=SPAN > 1):
        first_row = (tl.program_id(0) // BAND * SPAN + turn) * BLOCK_ROWS
        rows = first_row + tl.arange(0, BLOCK_ROWS)
        real = tl.full([BLOCK_ROWS], True, tl.int1) if ROWS % BLOCK_ROWS == 0 else rows < ROWS
        stacked = tl.cast(expert * ROWS, tl.int64) + stored_rows(rows, ROWS, GATED)
        total = tl.zeros([BLOCK_ROWS, BLOCK_TOKENS] if TRANSPOSED else [BLOCK_TOKENS, BLOCK_ROWS], tl.float32)
        for step in tl.range(STEPS, num_stages=STAGES):  # Setting the stages here pipelines the scale loads too.
            column = (step if SPLITS == 1 else tl.program_id(2) * STEPS + step) * BLOCK_COLUMNS
            x = _load(x_ptr + sources * COLUMNS, live, column, COLUMNS, BLOCK_COLUMNS)
            if NVFP4:
                w = _load(w_ptr + stacked * (COLUMNS // 2), real, column // 2, COLUMNS // 2, BLOCK_COLUMNS // 2)
                scale_ptrs = block_scales_ptr + stacked * (COLUMNS // 16)
                w = decode_nvfp4(w, _load(scale_ptrs, real, column // 16, COLUMNS // 16, BLOCK_COLUMNS // 16), dtype)
            else:
                w = _load(w_ptr + stacked * COLUMNS, real, column, COLUMNS, BLOCK_COLUMNS)
            if w.dtype == tl.int8:
                w = decode_e4m3(w, dtype)

            scale = None
            if x_scales_ptr is not None:
                scale = tl.load(x_scales_ptr + sources * GROUPS + column // GROUP, live, other=0.0)
                scale = tl.expand_dims(scale, 1 - TOKEN_AXIS)
            if block_scales_ptr is not None and not NVFP4:
                block = expert * ((ROWS + GROUP - 1) // GROUP) + first_row // (FOLD * GROUP)
                w_scale = tl.load(block_scales_ptr + block * GROUPS + column // GROUP)
                if GATED:
                    up_scale = tl.load(block_scales_ptr + (block + ROWS // 2 // GROUP) * GROUPS + column // GROUP)
                    w_scale = tl.where(tl.expand_dims(tl.arange(0, BLOCK_ROWS), TOKEN_AXIS) & 1 == 0, w_scale, up_scale)
                scale = w_scale if scale is None else scale * w_scale

            left, right = (w, x.T) if TRANSPOSED else (x, w.T)
            if scale is None:
                total = tl.dot(left, right, total, input_precision="ieee")
                if TRANSPOSED and w_ptr.dtype.element_ty.is_int():  # The left operand was decoded in registers.
                    total = await_dot(total)
            else:
                total = tl.fma(tl.dot(left, right), scale, total)

        if SPAN == 1:
            launch_next()
        y, keep = total.T if TRANSPOSED else total, live
        if SPLITS > 1:
            y, is_last = add_splits(y, live, parts_ptr, arrivals_ptr, SPLITS)
            keep &= is_last
        if row_scales_ptr is not None:
            y *= tl.load(row_scales_ptr + stacked, real)[None, :]
        write_tile(y, out_ptr, targets, keep, first_row, bias_ptr, topk_weights, ROWS, GATED, ACTIVATION, LIMIT)
