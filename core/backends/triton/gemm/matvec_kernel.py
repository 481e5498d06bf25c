"""The GEMV kernel, which uses no tensor cores. The pointer types select the weight format, as in `matmul_kernel`."""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs
from core.api.kernels.tiles import write_tile
from core.backends.triton.gemm.half_products import half_thread_sums
from core.backends.triton.gemm.numerics import GROUP, decode_e4m3, stored_rows


@triton.jit
def _thread_sums(w: tl.tensor, x_ptr: tl.tensor, start: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Return each thread's float32 dot product for each row. `w` holds the weights from column `start` on."""
    VECTOR: tl.constexpr = 128 // w.dtype.primitive_bitwidth
    # Load `x` in the shape of the weights, so that each thread gets the inputs for its own weights.
    offsets = tl.broadcast_to(start + tl.arange(0, w.shape[1])[None, :], w.shape)
    x = tl.load(x_ptr + offsets, offsets < COLUMNS, other=0.0)
    if w.dtype == tl.int8:
        w = decode_e4m3(w, tl.float16)
    return tl.sum(tl.reshape(w.to(tl.float32) * x.to(tl.float32), [w.shape[0], w.shape[1] // VECTOR, VECTOR]), 2)


@triton.jit(do_not_specialize=["first_expert"])
def matvec(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    block_scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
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
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:
    """Multiply one token, or one token-expert pair, by `BLOCK_ROWS` output features.

    A program loads all its weights into registers while earlier kernels are still running, and only then does the PDL
    wait. A MoE layer's first GEMV, which has an `ACTIVATION`, must wait first, because it needs the top-k ids. The down
    GEMV starts after that wait, so it can read the ids early. `EVICTION` is the weights' L2 eviction policy.
    """
    IS_FIRST: tl.constexpr = ACTIVATION != ""
    if IS_FIRST:
        await_inputs()
    first_row, pair, expert, is_local = tl.program_id(0) * BLOCK_ROWS, tl.program_id(1), 0, True
    if experts_ptr is not None:
        expert = tl.load(experts_ptr + pair) - first_expert
        is_local = (expert >= 0) & (expert < EXPERTS)
        expert = tl.where(is_local, expert, 0)
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    inside_rows = rows if ROWS % BLOCK_ROWS == 0 else tl.minimum(rows, ROWS - 1)
    stacked = (expert * ROWS + stored_rows(inside_rows, ROWS, GATED)).to(tl.int64)

    VECTOR: tl.constexpr = 128 // w_ptr.dtype.element_ty.primitive_bitwidth
    LANES: tl.constexpr = BLOCK_COLUMNS // VECTOR
    GROUPS: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP
    FOLD: tl.constexpr = 2 if GATED else 1
    IN_HALVES: tl.constexpr = (
        w_ptr.dtype.element_ty == tl.float8e4nv
        and x_ptr.dtype.element_ty == tl.bfloat16
        and COLUMNS % VECTOR == 0
        and tl.target_info.cuda_capability_geq(9)
    )
    PACKED: tl.constexpr = 4 if IN_HALVES else 1
    row_ptrs = (w_ptr.to(tl.pointer_type(tl.int32)) if IN_HALVES else w_ptr) + stacked[:, None] * (COLUMNS // PACKED)
    weights: tl.tuple = ()
    scales: tl.tuple = ()
    for start in tl.static_range(0, COLUMNS, BLOCK_COLUMNS):
        columns = start // PACKED + tl.arange(0, BLOCK_COLUMNS // PACKED)[None, :]
        inside = (columns < COLUMNS // PACKED) & is_local
        weights += (tl.load(row_ptrs + columns, inside, other=0.0, eviction_policy=EVICTION),)
        if block_scales_ptr is not None:
            block = expert * ((ROWS + GROUP - 1) // GROUP) + first_row // (FOLD * GROUP)
            groups = (start + tl.arange(0, LANES)[None, :] * VECTOR) // GROUP
            scale = tl.load(block_scales_ptr + block * GROUPS + groups, groups < GROUPS, other=0.0)
            if GATED:
                up_block = block + ROWS // 2 // GROUP
                up_scale = tl.load(block_scales_ptr + up_block * GROUPS + groups, groups < GROUPS, other=0.0)
                scale = tl.where(rows[:, None] & 1 == 0, scale, up_scale)
            scales += (scale,)
    if not IS_FIRST:
        await_inputs()

    x_ptr += (pair // TOP_K if IS_FIRST else pair) * COLUMNS
    totals = tl.zeros([BLOCK_ROWS, LANES], tl.float32)
    for step in tl.static_range(len(weights)):
        if IN_HALVES:
            sums = half_thread_sums(weights[step], x_ptr, step * BLOCK_COLUMNS, COLUMNS)
        else:
            sums = _thread_sums(weights[step], x_ptr, step * BLOCK_COLUMNS, COLUMNS)
        totals += sums if block_scales_ptr is None else sums * scales[step]

    y = tl.sum(totals, 1)
    if row_scales_ptr is not None:
        y *= tl.load(row_scales_ptr + stacked)
    if bias_ptr is not None:
        bias_ptr += expert * ROWS
    target = tl.full([1], pair, tl.int64)
    topk_weights = None if shares_ptr is None else tl.load(shares_ptr + target)
    write_tile(
        y[None, :], out_ptr, target, target >= 0, first_row, bias_ptr, topk_weights, ROWS, GATED, ACTIVATION, LIMIT
    )
