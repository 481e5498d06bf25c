"""Triton flash attention kernels over the `paged` layout. The softmax is in base 2, so `scale` includes log2(e)."""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs, await_inputs_only, launch_next, prefetch
from core.backends.triton.attention.columns import load_columns, store_columns
from core.backends.triton.attention.softmax import empty_state, fold, state_with_sinks
from core.backends.triton.attention.trees import tree_allows


@triton.jit
def _slots(positions: tl.tensor, pages_ptr: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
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
        offsets = _slots(cached, pages_ptr, PAGE_SIZE)[:, None] * SLOT_STRIDE + dims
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


@triton.jit
def _preloaded(
    heads_ptr: tl.tensor, wanted: tl.tensor, other: tl.tensor, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr
) -> tl.tensor:
    """Load the `wanted` cached heads. It bypasses L1, which could keep a neighbour's bytes from before their write."""
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    return tl.load(heads_ptr + dims, wanted[:, None] & (dims < DIM), other=other, cache_modifier=".cg")


@triton.jit(do_not_specialize=["table_stride", "count", "span"])
def few_queries(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    count: tl.tensor,
    tree_ptr: tl.tensor,
    span: tl.tensor,
    scale: tl.tensor,
    value_scale: tl.tensor,
    sinks_ptr: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    BRIEF: tl.constexpr,
) -> None:
    """The decode and verify kernel: attend a block of one KV head's (query, head) pairs to one split of the keys.

    Each sequence has `count` queries, or one if `count` is None. `out` is `[tokens, heads, splits, DIM]`. With several
    splits, `log_totals` receives the log-sum-exp of each, for `merge_splits`.

    `BRIEF` is for a decode step of so few programs that latency is all its cost. A program then loads its first block
    before the PDL wait, but for the last position, which is the only one that a decode step writes.
    """
    if count is None:
        count = 1
    kv_head, split, sequence = tl.program_id(0) % KV_HEADS, tl.program_id(1), tl.program_id(2)
    keys_ptr += kv_head * DIM
    values_ptr += kv_head * DIM
    # Lengths and page tables are written before the first layer, so the first keys can be prefetched before the PDL
    # wait.
    length, splits = tl.load(lengths_ptr + sequence), tl.num_programs(1)
    pages_ptr = table_ptr + tl.load(rows_ptr + sequence).to(tl.int64) * table_stride
    oldest = tl.maximum(length - count + 1 - WINDOW, 0) if WINDOW else 0
    split_size = tl.cdiv(length - oldest, splits * BLOCK_KEYS) * BLOCK_KEYS
    start = oldest + split * split_size
    stop, first = tl.minimum(start + split_size, length), start + tl.arange(0, BLOCK_KEYS)
    first_heads = _slots(tl.minimum(first, length - 1), pages_ptr, PAGE_SIZE)[:, None] * (KV_HEADS * DIM)
    if BRIEF:
        k = _preloaded(keys_ptr + first_heads, first < length - 1, 0.0, DIM, BLOCK_DIM)
        v = _preloaded(values_ptr + first_heads, first < length - 1, 0.0, DIM, BLOCK_DIM)
        await_inputs(BRIEF=True)
        k = _preloaded(keys_ptr + first_heads, first == length - 1, k, DIM, BLOCK_DIM)
        v = _preloaded(values_ptr + first_heads, first == length - 1, v, DIM, BLOCK_DIM)
    else:
        halves = first_heads + tl.arange(0, 2)[None, :] * (DIM // 2)
        prefetch(keys_ptr + halves)
        prefetch(values_ptr + halves)
        await_inputs_only()

    pairs = tl.program_id(0) // KV_HEADS * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
    indices, heads = tl.minimum(pairs // GROUP, count - 1), kv_head * GROUP + pairs % GROUP
    tokens, real = (sequence * count + indices).to(tl.int64), pairs < count * GROUP
    q = load_columns(queries_ptr + tokens * query_stride + heads * DIM, DIM, BLOCK_DIM)
    tree = None if tree_ptr is None else (tree_ptr + tokens * span, length - span, span)
    if sinks_ptr is None:
        state = empty_state(BLOCK_PAIRS, BLOCK_DIM)
    else:
        state = state_with_sinks(tl.load(sinks_ptr + heads), real & (split == 0), BLOCK_DIM)
    if BRIEF:
        scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee") * scale
        state = fold(state, tl.where((first < stop)[None, :], scores, -float("inf")), v.to(q.dtype))
        start += BLOCK_KEYS
    row_max, total, weighted = attend(
        state, q, length - count + indices, keys_ptr, values_ptr, pages_ptr, start, stop, scale,
        KV_HEADS * DIM, DIM, PAGE_SIZE, WINDOW, BLOCK_KEYS, MASKED=True, tree=tree, CAUSAL=CAUSAL,
    )  # fmt: skip
    launch_next()
    if value_scale is not None:
        weighted *= value_scale
    total = tl.where(total > 0, total, 1.0)
    results = (tokens * KV_HEADS * GROUP + heads) * splits + split
    store_columns(out_ptr + results * DIM, weighted / total[:, None], real, DIM)
    if log_totals_ptr is not None:
        tl.store(log_totals_ptr + results, row_max + tl.log2(total), real)


@triton.jit
def merge_splits(
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    out_ptr: tl.tensor,
    SPLITS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Merge `BLOCK_DIM` features of the split-KV results of one head of one query, weighted by their log-sum-exp."""
    await_inputs(BRIEF=True)
    head = tl.program_id(0)
    splits = head * SPLITS + tl.arange(0, SPLITS)
    dims = tl.program_id(1) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    log_totals = tl.load(log_totals_ptr + splits)
    parts = tl.load(parts_ptr + splits[:, None] * DIM + dims[None, :], dims[None, :] < DIM, other=0.0)
    weights = tl.exp2(log_totals - tl.max(log_totals))
    tl.store(out_ptr + head * DIM + dims, tl.sum(parts * weights[:, None], 0) / tl.sum(weights), dims < DIM)
