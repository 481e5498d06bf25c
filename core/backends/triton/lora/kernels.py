"""The two kernels of a LoRA update: `shrink` computes `x @ a.T`, and `expand` adds its product with `b` to the output.

Both work on tiles of tokens that share a slot. The grid has room for the most tiles that a step of its size can have,
so a CUDA graph serves any mix of adapters. No kernel of a step writes the groups or the slots, so each program finds
its tile and prefetches its weights while the previous kernel still runs.
"""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs, prefetch

_LINE = tl.constexpr(64)
"""The 16-bit values in a cache line."""


@triton.jit
def _find_tile(
    starts_ptr: tl.tensor, order_ptr: tl.tensor, SLOTS: tl.constexpr, BLOCK_SLOTS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Locate this program's tile. Returns whether it exists, its slot, and its places in `order`, mask and tokens."""
    tile, slots = tl.program_id(1), tl.arange(0, BLOCK_SLOTS)
    starts = tl.load(starts_ptr + slots, slots < SLOTS, other=0)
    stops = tl.load(starts_ptr + slots + 1, slots < SLOTS, other=0)
    counts = (stops - starts + BLOCK - 1) // BLOCK
    within = tile - (tl.cumsum(counts, 0) - counts)
    is_own = (within >= 0) & (within < counts)
    slot = tl.sum(tl.where(is_own, slots, 0))
    stop = tl.sum(tl.where(is_own, stops, 0))
    places = tl.sum(tl.where(is_own, starts + within * BLOCK, 0)) + tl.arange(0, BLOCK)
    live = places < stop
    return stop > 0, slot.to(tl.int64), places, live, tl.load(order_ptr + places, live, other=0).to(tl.int64)


@triton.jit
def _prefetch_rows(
    row_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Prefetch the first `rows` by `columns` values of a matrix, up to `ROWS` by `SPAN` of them."""
    row = tl.minimum(tl.arange(0, ROWS), rows - 1)
    column = tl.minimum(tl.arange(0, (SPAN + _LINE - 1) // _LINE) * _LINE, columns - 1)
    prefetch(row_ptr + row[:, None] * STRIDE + column[None, :])


@triton.jit
def shrink(
    x_ptr: tl.tensor,
    a_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    shrunk_ptr: tl.tensor,
    COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    SLOTS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    PREFETCHED: tl.constexpr,
) -> None:
    """Multiply one tile of tokens with one block of one part's `a`, over one split-K range of `STEPS` blocks.

    `shrunk` is float32 `[places in order, parts, rank blocks, SPLITS, BLOCK_RANK]`. Blocks past an adapter's own rank
    are not written.
    """
    RANK_BLOCKS: tl.constexpr = (RANK + BLOCK_RANK - 1) // BLOCK_RANK
    split, block = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS
    part, first_rank = block // RANK_BLOCKS, block % RANK_BLOCKS * BLOCK_RANK
    exists, slot, places, live, tokens = _find_tile(starts_ptr, order_ptr, SLOTS, BLOCK_SLOTS, BLOCK_TOKENS)
    rank = tl.load(ranks_ptr + slot * PARTS + part, exists, other=0) - first_rank
    first_column = split * (STEPS * BLOCK_COLUMNS)
    a_ptr += ((slot * PARTS + part) * RANK + first_rank) * COLUMNS
    if rank > 0:
        _prefetch_rows(a_ptr + first_column, COLUMNS, rank, COLUMNS - first_column, BLOCK_RANK, PREFETCHED)
    await_inputs(BRIEF=True)  # Idle programs wait too, or the next kernel could overtake the base layer.
    if rank > 0:
        ranks = tl.arange(0, BLOCK_RANK)
        total = tl.zeros([BLOCK_TOKENS, BLOCK_RANK], tl.float32)
        for step in range(STEPS):
            columns = first_column + step * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
            x = tl.load(x_ptr + tokens[:, None] * COLUMNS + columns, live[:, None] & (columns < COLUMNS), other=0.0)
            inside = (ranks < rank)[:, None] & (columns < COLUMNS)
            a = tl.load(a_ptr + ranks[:, None] * COLUMNS + columns, inside, other=0.0)
            total = tl.dot(x, a.T, total, input_precision="ieee")
        own = (places.to(tl.int64) * (PARTS * RANK_BLOCKS * SPLITS) + tl.program_id(0)) * BLOCK_RANK
        tl.store(shrunk_ptr + own[:, None] + ranks[None, :], total, live[:, None])


@triton.jit
def expand(
    shrunk_ptr: tl.tensor,
    b_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ROWS: tl.constexpr,
    EDGES: tl.constexpr,
    UNIT: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    SLOTS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Add up one tile's split-K results, multiply them with one block of one part's `b`, and add that to `out`.

    `EDGES` are the output features at which the parts begin and the last one ends, in multiples of `UNIT`. Counting in
    those shows the compiler that a block is aligned.
    """
    RANK_BLOCKS: tl.constexpr = (RANK + BLOCK_RANK - 1) // BLOCK_RANK
    UNITS: tl.constexpr = BLOCK_ROWS // UNIT
    block = tl.program_id(0)
    part, first, stop = block * 0, block * 0, block * 0
    for each in tl.static_range(PARTS):
        part = tl.where(block >= 0, each, part)
        first = tl.where(block >= 0, EDGES[each] + block * UNITS, first)
        stop = tl.where(block >= 0, EDGES[each + 1], stop)
        block -= (EDGES[each + 1] - EDGES[each] + UNITS - 1) // UNITS
    first_row, width = first * UNIT, (stop - first) * UNIT

    exists, slot, places, live, tokens = _find_tile(starts_ptr, order_ptr, SLOTS, BLOCK_SLOTS, BLOCK_TOKENS)
    rank = tl.load(ranks_ptr + slot * PARTS + part, exists, other=0)
    b_ptr += slot * RANK * ROWS + first_row
    if rank > 0:
        _prefetch_rows(b_ptr, ROWS, rank, width, BLOCK_RANK, BLOCK_ROWS)
    await_inputs()
    if rank > 0:
        rows, ranks = tl.arange(0, BLOCK_ROWS)[None, :], tl.arange(0, BLOCK_RANK)
        out_ptrs, kept = out_ptr + first_row + tokens[:, None] * ROWS + rows, live[:, None] & (rows < width)
        base = tl.load(out_ptrs, kept, other=0.0)
        own = (places.to(tl.int64) * PARTS + part) * (RANK_BLOCKS * SPLITS * BLOCK_RANK)
        splits = tl.arange(0, SPLITS) * BLOCK_RANK
        shrunk_ptrs = shrunk_ptr + own[:, None, None] + splits[None, :, None] + ranks[None, None, :]
        total = tl.zeros([BLOCK_TOKENS, BLOCK_ROWS], tl.float32)
        for first_rank in range(0, rank if RANK_BLOCKS > 1 else 1, BLOCK_RANK):
            inside = (first_rank + ranks < rank)[:, None] & (rows < width)
            b = tl.load(b_ptr + (first_rank + ranks)[:, None] * ROWS + rows, inside, other=0.0)
            shrunk = tl.sum(tl.load(shrunk_ptrs + first_rank * SPLITS, live[:, None, None], other=0.0), 1)
            total = tl.dot(shrunk.to(b.dtype), b, total, input_precision="ieee")
        tl.store(out_ptrs, (base.to(tl.float32) + total).to(base.dtype), kept)
