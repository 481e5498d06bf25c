"""The indexer's kernels: score the blocks, pick each query's best, and merge the picks of a tile of queries."""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs
from core_minimax_m3.attention.kernels.tiles import UNALIGNED, VARYING, find_pages, find_tile, slots_of

_LAST = tl.constexpr(2**31 - 1)
_LOWEST_RANK = tl.constexpr(-(2**63))
_HIGHEST_RANK = tl.constexpr(2**63 - 1)


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def score_blocks(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    scores_stride: tl.tensor,
    pass_start: tl.tensor,
    pass_stop: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PICKS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Score a share of the blocks for all index heads of a tile of queries.

    Only blocks before a query's own compete. Those are whole and visible, so nothing needs a causal mask.
    """
    first, count, position = find_tile(tl.program_id(0), lengths_ptr, starts_ptr, pass_start, pass_stop, TOKENS)
    pages_ptr, earlier = find_pages(table_ptr, rows_ptr, table_stride), (position + count - 1) // BLOCK
    await_inputs(BRIEF=True)
    if (count <= 0) | (earlier < PICKS) | (tl.program_id(1) >= earlier):
        return
    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
    tokens, heads, real = (first + rows // HEADS).to(tl.int64), rows % HEADS, rows < count * HEADS
    q = tl.load(queries_ptr + (tokens * query_stride + heads * DIM)[:, None] + dims, real[:, None], other=0.0)
    results = scores_ptr + (heads * (pass_stop - pass_start) + tokens - pass_start) * scores_stride
    offsets = tl.minimum(tl.arange(0, KEYS), BLOCK - 1)  # Repeating a key does not change the maximum.
    for block in range(tl.program_id(1), earlier, tl.num_programs(1)):
        k = tl.load(keys_ptr + slots_of(block * BLOCK + offsets, pages_ptr, PAGE_SIZE)[:, None] * DIM + dims)
        tl.store(results + block, tl.max(tl.dot(q, tl.trans(k), input_precision="ieee"), 1), real)


@triton.jit
def _position(token: tl.tensor, lengths_ptr: tl.tensor, starts_ptr: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """Return a token's position in its sequence, which a binary search finds."""
    low, high = sequences * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_later = tl.load(starts_ptr + middle) <= token
        low, high = tl.where(is_later, middle, low), tl.where(is_later, high, middle)
    return tl.load(lengths_ptr + low) - tl.load(starts_ptr + low + 1) + token


@triton.jit
def _ranks(scores: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """Pack each score with its block into an int64 that is higher for a higher score, and then for an earlier block."""
    bits = scores.to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, -(bits & _LAST), bits).to(tl.int64) << 32) | (blocks ^ _LAST).to(tl.int64)


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def pick_blocks(
    scores_ptr: tl.tensor,
    picks_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sequences: tl.tensor,
    scores_stride: tl.tensor,
    pass_start: tl.tensor,
    BLOCK: tl.constexpr,
    PICKS: tl.constexpr,
    WIDTH: tl.constexpr,
    SCORES: tl.constexpr,
) -> None:
    """List the blocks of one query and KV head in a row of `picks`, and count them. Unused places hold `_LAST`."""
    own = _position(pass_start + tl.program_id(0), lengths_ptr, starts_ptr, sequences) // BLOCK
    row = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)
    places = tl.arange(0, WIDTH)
    picks = tl.where(places <= own, places, _LAST)
    await_inputs(BRIEF=True)
    if own >= PICKS:
        # The best ranks so far. Each place that a block can win starts with a different one, below every block's.
        best = tl.where(places < PICKS - 1, places.to(tl.int64) + _LOWEST_RANK, _HIGHEST_RANK)
        worst = tl.min(best)
        for start in range(0, own, SCORES):
            blocks = start + tl.arange(0, SCORES)
            scores = tl.load(scores_ptr + row * scores_stride + blocks, blocks < own, other=0.0)
            ranks = tl.where(blocks < own, _ranks(scores, blocks), _LOWEST_RANK)
            highest = tl.max(ranks)
            while highest > worst:
                best = tl.where(best == worst, highest, best)
                ranks = tl.where(ranks == highest, _LOWEST_RANK, ranks)
                worst, highest = tl.min(best), tl.max(ranks)
        picks = tl.where(places < PICKS - 1, (best & _LAST).to(tl.int32) ^ _LAST, own)
    tl.store(picks_ptr + row * PICKS + places, picks, places < PICKS)
    tl.store(counts_ptr + row, tl.minimum(own + 1, PICKS))


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def merge_picks(
    picks_ptr: tl.tensor,
    merged_ptr: tl.tensor,
    members_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    pass_start: tl.tensor,
    pass_stop: tl.tensor,
    PICKS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """List the blocks that any query of a tile picked for one KV head, each with a bit for every query that did.

    The lists start at the row of the tile's first token, and have the rows of its other tokens to run into.
    """
    first, count, _ = find_tile(tl.program_id(0), lengths_ptr, starts_ptr, pass_start, pass_stop, TOKENS)
    await_inputs(BRIEF=True)
    if count <= 0:
        return
    row = (tl.program_id(1) * (pass_stop - pass_start) + first - pass_start).to(tl.int64)
    flat = tl.arange(0, ROWS * WIDTH)
    tokens, places = flat // WIDTH, flat % WIDTH
    picks = tl.load(picks_ptr + (row + tokens) * PICKS + places, (tokens < count) & (places < PICKS), other=_LAST)
    block, listed = tl.min(picks), count * 0
    while block < _LAST:
        tl.store(merged_ptr + row * PICKS + listed, block)
        tl.store(members_ptr + row * PICKS + listed, tl.sum(tl.where(picks == block, 1 << tokens, 0)))
        block, listed = tl.min(tl.where(picks > block, picks, _LAST)), listed + 1
    tl.store(counts_ptr + row, listed)
