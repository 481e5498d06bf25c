"""Triton flash attention kernels over the `paged` layout. The softmax is in base 2, so `scale` includes log2(e)."""

import triton
import triton.language as tl

from core.backends.triton.attention.softmax import empty_state, fold, state_with_sinks
from core.backends.triton.attention.trees import tree_allows


@triton.jit
def slots_of(positions: tl.tensor, pages_ptr: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(pages_ptr + positions // PAGE_SIZE).to(tl.int64) * PAGE_SIZE + positions % PAGE_SIZE


@triton.jit
def attend(
    state: tl.tuple,
    q: tl.tensor,
    query_positions: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    tree: tl.tuple = None,
    CAUSAL: tl.constexpr = True,
    lookahead: tl.tensor = None,
    oldest: tl.tensor = None,
) -> tl.tuple:
    """Add the keys at positions `start` to `stop` to the online softmax `state`.

    Without `MASKED`, the keys must fill whole blocks and be visible to every query. `tree` is a tuple of each query's
    row of the tree mask, the position where the mask's span starts, and the span. `lookahead` is how many later
    positions each query sees. Positions before `oldest` are outside every query's window, and their pages are not read.
    """
    dims = tl.arange(0, q.shape[1])[None, :]
    for block in range(start, stop, BLOCK_KEYS):
        positions = block + tl.arange(0, BLOCK_KEYS)
        # Past the end, the last key is read again; its score is masked below.
        cached = tl.minimum(positions, stop - 1) if MASKED else positions
        if oldest is not None:
            cached = tl.maximum(cached, oldest)
        offsets = slots_of(cached, pages_ptr, PAGE_SIZE)[:, None] * SLOT_STRIDE + dims
        if q.shape[1] == DIM:
            k, v = tl.load(keys_ptr + offsets), tl.load(values_ptr + offsets)
        else:
            k = tl.load(keys_ptr + offsets, dims < DIM, other=0.0)
            v = tl.load(values_ptr + offsets, dims < DIM, other=0.0)
        scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee") * scale
        if MASKED:
            distances = query_positions[:, None] - positions[None, :]
            if not CAUSAL:
                distances = tl.abs(distances)
            nearest = 0 if lookahead is None else -lookahead[:, None]
            visible = (distances >= nearest) & (positions[None, :] < stop)
            if WINDOW:
                visible &= distances < WINDOW
            if tree is not None:
                visible &= tree_allows(tree[0][:, None], positions[None, :] - tree[1], tree[2])
            scores = tl.where(visible, scores, -float("inf"))
        state = fold(state, scores, v.to(q.dtype))
    return state


@triton.jit(do_not_specialize=["table_stride"])
def prefill(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    lookahead_ptr: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    value_scale: tl.tensor,
    sinks_ptr: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Compute prefill attention for one head and one block of a sequence's queries: causal, but for any lookahead."""
    head, sequence = tl.program_id(0), tl.program_id(2)
    # The last blocks see the most keys, so they start first.
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_QUERIES
    query_start = tl.load(query_starts_ptr + sequence)
    count = tl.load(query_starts_ptr + sequence + 1) - query_start
    if first >= count:
        return
    length = tl.load(lengths_ptr + sequence)
    pages_ptr = table_ptr + tl.load(rows_ptr + sequence).to(tl.int64) * table_stride
    indices = first + tl.arange(0, BLOCK_QUERIES)
    tokens = (query_start + indices).to(tl.int64)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (indices < count)[:, None] & (dims < DIM)
    q = tl.load(queries_ptr + tokens * query_stride + head * DIM + dims, inside, other=0.0)

    positions = length - count + indices
    earliest = length - count + first
    keys_ptr += head // GROUP * DIM
    values_ptr += head // GROUP * DIM
    if sinks_ptr is None:
        state = empty_state(BLOCK_QUERIES, BLOCK_DIM)
    else:
        state = state_with_sinks(tl.load(sinks_ptr + head + 0 * indices), indices < count, BLOCK_DIM)
    if WINDOW:
        edge = tl.maximum(earliest - WINDOW + 1, 0)
    else:
        edge = earliest // BLOCK_KEYS * BLOCK_KEYS
        state = attend(
            state, q, positions, keys_ptr, values_ptr, pages_ptr, 0, edge, scale,
            KV_HEADS * DIM, DIM, PAGE_SIZE, WINDOW, BLOCK_KEYS, MASKED=False,
        )  # fmt: skip
    stop, lookahead = earliest + BLOCK_QUERIES, None
    if lookahead_ptr is not None:
        lookahead = tl.load(lookahead_ptr + query_start + indices, indices < count, other=0)
        stop = tl.max(positions + lookahead) + 1
    stop = tl.minimum(stop, length)
    _, total, weighted = attend(
        state, q, positions, keys_ptr, values_ptr, pages_ptr, edge, stop, scale,
        KV_HEADS * DIM, DIM, PAGE_SIZE, WINDOW, BLOCK_KEYS, MASKED=True, lookahead=lookahead,
    )  # fmt: skip
    if value_scale is not None:
        weighted *= value_scale
    out = weighted / tl.where(total > 0, total, 1.0)[:, None]
    tl.store(out_ptr + (tokens * KV_HEADS * GROUP + head) * DIM + dims, out, inside)
