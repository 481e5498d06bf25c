"""The Triton kernels around DeepGEMM's two grouped GEMMs.

A *pair* is a token and one of its top-k experts, and its index is `token * top_k + choice`. Each pair of this rank gets
a *row* of the GEMMs' operands. An expert's rows are consecutive, and start at a multiple of `TILE`. The rows in between
are never written before the first GEMM, and nothing that is computed from them is read.
"""

import triton
import triton.language as tl

from core.api import QuantizedInput
from core.api.kernels.launch import await_inputs
from core.api.kernels.quantize import quantize_groups
from core.api.kernels.tiles import gated

_GROUP = tl.constexpr(QuantizedInput.GROUP)


@triton.jit(do_not_specialize=["pairs", "first_expert"])
def count_pairs(
    experts_ptr: tl.tensor,
    places_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    pairs: tl.tensor,
    first_expert: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Count one expert's pairs, and give each its place among them."""
    await_inputs(BRIEF=True)
    expert, lanes = first_expert + tl.program_id(0), tl.arange(0, BLOCK)
    own = tl.zeros([BLOCK], tl.int32)
    for block in range(0, pairs, BLOCK):
        own += (tl.load(experts_ptr + block + lanes, block + lanes < pairs, other=-1) == expert).to(tl.int32)
    tl.store(counts_ptr + tl.program_id(0), tl.sum(own))
    places = tl.cumsum(own) - own  # Each lane numbers its own pairs, so the loops need no reduction.
    for block in range(0, pairs, BLOCK):
        is_own = tl.load(experts_ptr + block + lanes, block + lanes < pairs, other=-1) == expert
        tl.store(places_ptr + block + lanes, places, is_own)
        places += is_own.to(tl.int32)


@triton.jit(do_not_specialize=["capacity", "first_expert"])
def gather_quantized(
    x_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    places_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    capacity: tl.tensor,
    first_expert: tl.tensor,
    HIDDEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
) -> None:
    """Quantize one token, and store it in the row of each of its pairs. The scales are `[groups, capacity]`.

    It also stores each pair's row, or -1 for another rank's expert, and the end of each expert's rows.
    """
    await_inputs(BRIEF=True)
    token, experts, choices = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_EXPERTS), tl.arange(0, BLOCK_CHOICES)
    groups = tl.arange(0, BLOCK_GROUPS)
    columns = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    x = tl.load(x_ptr + token * HIDDEN + columns, columns < HIDDEN, other=0.0)

    counts = tl.load(counts_ptr + experts, experts < EXPERTS, other=0)
    padded = (counts + TILE - 1) // TILE * TILE
    if token == 0:
        tl.store(ends_ptr + experts, tl.cumsum(padded) - padded + counts, experts < EXPERTS)
    pairs = token * TOP_K + choices
    chosen = tl.load(experts_ptr + pairs, choices < TOP_K, other=-1) - first_expert
    is_local = (chosen >= 0) & (chosen < EXPERTS)
    starts = tl.sum(tl.where(experts[None, :] < chosen[:, None], padded[None, :], 0), 1)
    rows = tl.where(is_local, starts + tl.load(places_ptr + pairs, is_local, other=0), -1)
    tl.store(rows_ptr + pairs, rows, choices < TOP_K)

    values, scales = quantize_groups(x.to(tl.float32))
    scale_ptrs = scales_ptr + groups[:, None] * capacity + rows[None, :]
    tl.store(scale_ptrs, scales[:, None], (groups[:, None] * _GROUP < HIDDEN) & is_local[None, :])
    targets = rows.to(tl.int64)[:, None, None] * HIDDEN + columns[None, :, :]
    tl.store(values_ptr + targets, values[None, :, :], is_local[:, None, None] & (columns < HIDDEN)[None, :, :])


@triton.jit(do_not_specialize=["capacity"])
def activate_quantized(
    gate_up_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    capacity: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Apply the gated activation to one group of features in `BLOCK_ROWS` rows, and quantize the result."""
    await_inputs(BRIEF=True)
    GROUPS: tl.constexpr = WIDTH // _GROUP
    first, group = tl.program_id(0) // GROUPS * BLOCK_ROWS, tl.program_id(0) % GROUPS
    if first < tl.load(ends_ptr + EXPERTS - 1):
        rows = (first + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
        columns = group * _GROUP + tl.arange(0, _GROUP)[None, :]
        gate_ptrs = gate_up_ptr + rows[:, None] * 2 * WIDTH + columns
        gate, up = tl.load(gate_ptrs).to(tl.float32), tl.load(gate_ptrs + WIDTH).to(tl.float32)
        values, scales = quantize_groups(gated(gate, up, ACTIVATION, LIMIT))
        tl.store(values_ptr + rows[:, None] * WIDTH + columns, values)
        tl.store(scales_ptr + group * capacity + rows, scales)


@triton.jit
def sum_weighted(
    outputs_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sum the rows of one token's pairs on this rank, each times its top-k weight."""
    await_inputs(BRIEF=True)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(rows_ptr + token * TOP_K + choice).to(tl.int64)
        output = tl.load(outputs_ptr + row * HIDDEN + columns, (columns < HIDDEN) & (row >= 0), other=0.0)
        total += tl.load(weights_ptr + token * TOP_K + choice) * output.to(tl.float32)
    tl.store(out_ptr + token * HIDDEN + columns, total, columns < HIDDEN)
