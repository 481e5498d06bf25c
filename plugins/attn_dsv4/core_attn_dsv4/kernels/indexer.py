"""The indexer's kernels: `score` rates a token's entries, and `select` lists the best. Both skip a token with few."""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs
from core.api.kernels.top_k import find_cut, load_ranks, pick
from core_attn_dsv4.kernels.common import UNALIGNED, VARYING, angles_at, entry_rows, locate, rotate


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def score(
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    sequences: tl.tensor,
    table_stride: tl.tensor,
    entry_table_ptr: tl.tensor,
    first_token: tl.tensor,
    scores_ptr: tl.tensor,
    score_stride: tl.tensor,
    queries_ptr: tl.tensor,
    query_stride: tl.tensor,
    weights_ptr: tl.tensor,
    weight_stride: tl.tensor,
    cos_sin_ptr: tl.tensor,
    rope_rows: tl.tensor,
    keys_ptr: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    TOPK: tl.constexpr,
    RATIO: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TOKENS_PER_SLOT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Score a token's entries. The programs in its row of the grid take turns at blocks of them."""
    token = first_token + tl.program_id(0)
    position, table_row = locate(token, starts_ptr, lengths_ptr, rows_ptr, sequences, table_stride)
    await_inputs(BRIEF=True)
    count, start = (position + 1) // RATIO, tl.program_id(1) * BLOCK
    if (count <= TOPK) | (start >= count):
        return
    heads, columns = tl.arange(0, HEADS), tl.arange(0, DIM)[None, :]
    raw = tl.load(queries_ptr + token.to(tl.int64) * query_stride + heads[:, None] * DIM + columns)
    q = tl.trans(rotate(raw.to(tl.float32), angles_at(cos_sin_ptr, position, rope_rows, ROPE), ROPE).to(raw.dtype))
    weights = tl.load(weights_ptr + token.to(tl.int64) * weight_stride + heads).to(tl.float32)
    scores_ptr += tl.program_id(0).to(tl.int64) * score_stride
    for block in range(start, count, tl.num_programs(1) * BLOCK):
        numbers = block + tl.arange(0, BLOCK)
        rows = entry_rows(numbers, position, entry_table_ptr + table_row, RATIO, PAGE_SIZE, TOKENS_PER_SLOT)
        keys = tl.load(keys_ptr + rows.to(tl.int64)[:, None] * DIM + columns).to(raw.dtype)
        by_head = tl.maximum(tl.dot(keys, q, input_precision="ieee"), 0.0)
        tl.store(scores_ptr + numbers, tl.sum(by_head * weights[None, :], 1), numbers < count)


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def select(
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    sequences: tl.tensor,
    table_stride: tl.tensor,
    entry_table_ptr: tl.tensor,
    first_token: tl.tensor,
    scores_ptr: tl.tensor,
    score_stride: tl.tensor,
    picks_ptr: tl.tensor,
    TOPK: tl.constexpr,
    RATIO: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TOKENS_PER_SLOT: tl.constexpr,
    BLOCK: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    """Write the cache rows of a token's `TOPK` best entries to `picks`. A row of scores ends in `HELD` spare floats."""
    token = first_token + tl.program_id(0)
    position, table_row = locate(token, starts_ptr, lengths_ptr, rows_ptr, sequences, table_stride)
    await_inputs(BRIEF=True)
    count = (position + 1) // RATIO
    if count <= TOPK:
        return
    scores_ptr += tl.program_id(0).to(tl.int64) * score_stride
    query = scores_ptr, count, count, count
    cut, ties = find_cut(query, None, scores_ptr + score_stride - HELD, TOPK, HELD)
    picks_ptr += token.to(tl.int64) * TOPK
    taken = tl.full([], 0, tl.int32)
    for start in range(0, count, BLOCK):
        numbers = start + tl.arange(0, BLOCK)
        rows = entry_rows(numbers, position, entry_table_ptr + table_row, RATIO, PAGE_SIZE, TOKENS_PER_SLOT)
        picked, offsets, ties, taken = pick(load_ranks(query, None, start, BLOCK), cut, ties, taken)
        tl.store(picks_ptr + offsets, rows, picked)
