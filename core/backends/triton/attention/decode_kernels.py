"""Triton kernels for GQA's decode and verify phases, with split-KV. The softmax is in base 2, as in `gqa_kernels`."""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs, await_inputs_only, launch_next, prefetch
from core.backends.triton.attention.columns import load_columns, store_columns
from core.backends.triton.attention.gqa_kernels import attend, slots_of
from core.backends.triton.attention.softmax import empty_state, fold, state_with_sinks

FIRST_START = tl.constexpr(2)
"""A prefix's plan holds its row of the page table, its length, and from here where each sequence's own keys start."""


@triton.jit(do_not_specialize=["table_stride", "tokens"])
def attend_to_prefix(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    table_ptr: tl.tensor,
    prefix_ptr: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Attend a block of one KV head's (query, head) pairs, from many sequences, to one split of their shared prefix."""
    row, length = tl.load(prefix_ptr), tl.load(prefix_ptr + 1)
    if length == 0:
        if tl.program_id(0) + tl.program_id(1) == 0:  # The next kernel relies on this one to wait for the last.
            await_inputs(BRIEF=True)
        return
    await_inputs_only()
    kv_head, split, splits = tl.program_id(0) % KV_HEADS, tl.program_id(1), tl.num_programs(1)
    pairs = tl.program_id(0) // KV_HEADS * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
    token, heads = tl.minimum(pairs // GROUP, tokens - 1).to(tl.int64), kv_head * GROUP + pairs % GROUP
    q = load_columns(queries_ptr + token * query_stride + heads * DIM, DIM, BLOCK_DIM)
    split_size = tl.cdiv(length, splits * BLOCK_KEYS) * BLOCK_KEYS
    row_max, total, weighted = attend(
        empty_state(BLOCK_PAIRS, BLOCK_DIM), q, None, keys_ptr + kv_head * DIM, values_ptr + kv_head * DIM,
        table_ptr + row.to(tl.int64) * table_stride, split * split_size, tl.minimum((split + 1) * split_size, length),
        scale, KV_HEADS * DIM, DIM, PAGE_SIZE, 0, BLOCK_KEYS, MASKED=False,
    )  # fmt: skip
    launch_next()
    total, real = tl.where(total > 0, total, 1.0), pairs < tokens * GROUP
    results = (token * KV_HEADS * GROUP + heads) * splits + split
    store_columns(parts_ptr + results * DIM, weighted / total[:, None], real, DIM)
    tl.store(log_totals_ptr + results, row_max + tl.log2(total), real)


@triton.jit
def _with_part(state: tl.tuple, log_total: tl.tensor, part: tl.tensor) -> tl.tuple:
    """Add the result of attending to other keys, and its log-sum-exp, to an online softmax state."""
    row_max, total, weighted = state
    new_max = tl.maximum(row_max, log_total)
    decay, weight = tl.exp2(row_max - new_max), tl.exp2(log_total - new_max)
    return new_max, total * decay + weight, weighted * decay[:, None] + part * weight[:, None]


@triton.jit
def _preloaded(
    heads_ptr: tl.tensor, wanted: tl.tensor, other: tl.tensor, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr
) -> tl.tensor:
    """Load the `wanted` cached heads. It bypasses L1, which could keep a neighbour's bytes from before their write."""
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    return tl.load(heads_ptr + dims, wanted[:, None] & (dims < DIM), other=other, cache_modifier=".cg")


@triton.jit(do_not_specialize=["table_stride", "count", "span", "prefix_splits"])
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
    prefix_ptr: tl.tensor,
    prefix_parts_ptr: tl.tensor,
    prefix_log_totals_ptr: tl.tensor,
    prefix_splits: tl.tensor,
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
    splits, `log_totals` receives the log-sum-exp of each, for `merge_splits`. With `prefix_ptr`, a sequence that shares
    the prefix takes the results of `attend_to_prefix` in place of those keys.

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
    if prefix_ptr is not None:
        oldest = tl.load(prefix_ptr + FIRST_START + sequence)
    split_size = tl.cdiv(length - oldest, splits * BLOCK_KEYS) * BLOCK_KEYS
    start = oldest + split * split_size
    stop, first = tl.minimum(start + split_size, length), start + tl.arange(0, BLOCK_KEYS)
    first_heads = slots_of(tl.minimum(first, length - 1), pages_ptr, PAGE_SIZE)[:, None] * (KV_HEADS * DIM)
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
    if prefix_ptr is not None:
        for part in range(split, tl.where(oldest > 0, prefix_splits, 0), splits):
            parts = (tokens * KV_HEADS * GROUP + heads) * prefix_splits + part
            result = load_columns(prefix_parts_ptr + parts * DIM, DIM, BLOCK_DIM)
            state = _with_part(state, tl.load(prefix_log_totals_ptr + parts), result)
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
