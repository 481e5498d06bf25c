"""Flash attention over a list of blocks. The softmax is in base 2, so `scale` includes log2(e) and any K scale."""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs
from core_minimax_m3.attention.kernels.tiles import UNALIGNED, VARYING, find_pages, find_tile, slots_of

# Finite, so that a query that has seen no key yet gives exp2(0), not NaN.
_NO_SCORE = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def attend_blocks(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    members_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    pass_start: tl.tensor,
    pass_stop: tl.tensor,
    scale: tl.tensor,
    value_scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PICKS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Attend a tile of queries, with all query heads of one KV head, to one split of the tile's blocks.

    `out` is `[tokens of the pass, heads, splits, DIM]`. With several splits, `log_totals` receives the log-sum-exp of
    each, for `merge_splits`. A tile of one token has no `members`.
    """
    STEPS: tl.constexpr = (BLOCK + KEYS - 1) // KEYS
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    first, count, position = find_tile(tile, lengths_ptr, starts_ptr, pass_start, pass_stop, TOKENS)
    pages_ptr = find_pages(table_ptr, rows_ptr, table_stride)
    await_inputs(BRIEF=True)
    if count <= 0:
        return
    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
    indices, heads = tl.minimum(rows // GROUP, count - 1), kv_head * GROUP + rows % GROUP
    tokens = (first + indices).to(tl.int64)
    q = tl.load(queries_ptr + (tokens * query_stride + heads * DIM)[:, None] + dims)

    listed = (kv_head * (pass_stop - pass_start) + first - pass_start).to(tl.int64)
    row_max, total = tl.full([ROWS], _NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, DIM], tl.float32)
    for step in range(split, tl.load(counts_ptr + listed) * STEPS, splits):
        entry, offsets = listed * PICKS + step // STEPS, step % STEPS * KEYS + tl.arange(0, KEYS)
        positions = tl.load(blocks_ptr + entry) * BLOCK + offsets
        # Past the tile's last token, that token's key is read again; its score is masked below.
        slots = slots_of(tl.minimum(positions, position + count - 1), pages_ptr, PAGE_SIZE)
        cached = (slots * KV_HEADS + kv_head)[:, None] * DIM + dims
        k, v = tl.load(keys_ptr + cached).to(q.dtype), tl.load(values_ptr + cached).to(q.dtype)
        last_seen = position + indices
        if members_ptr is not None:
            last_seen = tl.where((tl.load(members_ptr + entry) >> indices) & 1 != 0, last_seen, -1)
        visible = positions[None, :] <= last_seen[:, None]
        if BLOCK % KEYS:
            visible &= offsets[None, :] < BLOCK
        scores = tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, total = new_max, total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(q.dtype), v, weighted * decay[:, None], input_precision="ieee")

    total, real = tl.where(total > 0, total, 1.0), rows < count * GROUP
    results = ((tokens - pass_start) * (KV_HEADS * GROUP) + heads) * splits + split
    tl.store(out_ptr + results[:, None] * DIM + dims, weighted * (value_scale / total)[:, None], real[:, None])
    if log_totals_ptr is not None:
        tl.store(log_totals_ptr + results, row_max + tl.log2(total), real)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    out_ptr: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    """Add up the splits of one head of one query, each weighted by its share of the softmax's total."""
    head, split, dims = tl.program_id(0), tl.arange(0, MOST_SPLITS)[:, None], tl.arange(0, DIM)
    await_inputs(BRIEF=True)
    log_totals = tl.load(log_totals_ptr + head * splits + split, split < splits, other=-float("inf"))
    parts = tl.load(parts_ptr + (head * splits + split) * DIM + dims[None, :], split < splits, other=0.0)
    shares = tl.exp2(log_totals - tl.max(log_totals))
    tl.store(out_ptr + head * DIM + dims, tl.sum(parts * shares, 0) / tl.sum(shares))
