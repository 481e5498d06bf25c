"""The attention kernel. It also does the queries' norm and RoPE, and the inverse RoPE of the output."""

import triton
import triton.language as tl

from core.api.kernels.attention import NO_SCORE
from core.api.kernels.launch import await_inputs
from core_attn_dsv4.kernels.common import UNALIGNED, VARYING, angles_at, locate, rotate

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load_keys(source: tl.tuple, indices: tl.tensor, DIM: tl.constexpr, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """Load keys from a source: `count` rows of a pool, which belong to the positions `first`, `first + step` and so on.

    One form for the window, the entries and the picks costs a single page table lookup for each key. An index past the
    end repeats the last key, so that stale pages, and any NaN in them, stay unread.
    """
    pool_ptr, pages_ptr, first, step, page_rows, count = source
    positions = (first + tl.minimum(indices, count - 1) * step).to(tl.uint32)
    rows = tl.load(pages_ptr + positions // PAGE_SIZE) * page_rows + positions % PAGE_SIZE * page_rows // PAGE_SIZE
    return tl.load(pool_ptr + rows.to(tl.int64)[:, None] * DIM + tl.arange(0, DIM)[None, :])


@triton.jit
def _either(condition: tl.tensor, one: tl.tuple, other: tl.tuple) -> tl.tuple:
    """Choose between two sources of keys without a branch, which would keep their loads from being pipelined."""
    return (
        tl.where(condition, one[0], other[0]),
        tl.where(condition, one[1], other[1]),
        tl.where(condition, one[2], other[2]),
        tl.where(condition, one[3], other[3]),
        tl.where(condition, one[4], other[4]),
        tl.where(condition, one[5], other[5]),
    )


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def attend(
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    sequences: tl.tensor,
    table_stride: tl.tensor,
    window_table_ptr: tl.tensor,
    entry_table_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    query_stride: tl.tensor,
    cos_sin_ptr: tl.tensor,
    rope_rows: tl.tensor,
    sinks_ptr: tl.tensor,
    window_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    picks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    WINDOW: tl.constexpr,
    TOPK: tl.constexpr,
    RATIO: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TOKENS_PER_SLOT: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Attend a block of one token's heads to one split of its keys: its window, and then its entries.

    `out` is `[tokens, HEADS, splits, DIM]`. With several splits, `log_totals` receives what `merge` weights them by,
    and the first split has the sink. All heads share the keys, so even one token's heads make a tile for tensor cores.
    """
    blocks: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    token, split, splits = tl.program_id(0) // blocks, tl.program_id(1), tl.num_programs(1)
    position, table_row = locate(token, starts_ptr, lengths_ptr, rows_ptr, sequences, table_stride)
    await_inputs(BRIEF=True)
    token = token.to(tl.int64)
    lanes, columns = tl.program_id(0) % blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS), tl.arange(0, DIM)[None, :]
    heads, angles_ptr = tl.minimum(lanes, HEADS - 1), angles_at(cos_sin_ptr, position, rope_rows, ROPE)
    dtype: tl.constexpr = queries_ptr.dtype.element_ty
    raw = tl.load(queries_ptr + token * query_stride + heads[:, None] * DIM + columns).to(tl.float32)
    q = rotate(raw * tl.rsqrt(tl.sum(raw * raw, 1) / DIM + eps)[:, None], angles_ptr, ROPE).to(dtype)

    recent = tl.minimum(position + 1, WINDOW)
    window = window_ptr, window_table_ptr + table_row, position + 1 - recent, 1, PAGE_SIZE, recent
    window_blocks = tl.cdiv(recent, BLOCK_KEYS)
    key_blocks = window_blocks
    if entries_ptr is not None:
        complete = (position + 1) // RATIO
        entries = entries_ptr, entry_table_ptr + table_row, RATIO - 1, RATIO, PAGE_SIZE // TOKENS_PER_SLOT, complete
        if picks_ptr is not None:  # A list of rows is a page table with one row in a page.
            entries = _either(complete > TOPK, (entries_ptr, picks_ptr + token * TOPK, 0, PAGE_SIZE, 1, TOPK), entries)
        key_blocks += tl.cdiv(entries[5], BLOCK_KEYS)
    split_size = tl.cdiv(key_blocks, splits)

    # Tiles are [keys, heads], because Hopper's MMA needs 64 rows and a rank may have only 8 heads.
    best = tl.where(split == 0, tl.load(sinks_ptr + heads) * _LOG2_E, NO_SCORE)
    total = tl.full([BLOCK_HEADS], 1.0, tl.float32)  # The first key of a later split decays this to zero.
    weighted = tl.zeros([DIM, BLOCK_HEADS], tl.float32)
    for block in range(split * split_size, tl.minimum((split + 1) * split_size, key_blocks)):
        indices = tl.where(block < window_blocks, block, block - window_blocks) * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
        source = window if entries_ptr is None else _either(block < window_blocks, window, entries)
        keys = _load_keys(source, indices, DIM, PAGE_SIZE).to(dtype)
        logits = tl.dot(keys, tl.trans(q), input_precision="ieee") * (scale * _LOG2_E)
        logits = tl.where(indices[:, None] < source[5], logits, -float("inf"))
        new_best = tl.maximum(best, tl.max(logits, 0))
        weights, decay = tl.exp2(logits - new_best[None, :]), tl.exp2(best - new_best)
        total, best = total * decay + tl.sum(weights, 0), new_best
        weighted = tl.dot(tl.trans(keys), weights.to(dtype), weighted * decay[None, :], input_precision="ieee")

    attention = rotate(tl.trans((weighted * (1 / total)[None, :]).to(dtype)).to(tl.float32), angles_ptr, ROPE, True)
    results = (token * HEADS + heads) * splits + split
    tl.store(out_ptr + results[:, None] * DIM + columns, attention, lanes[:, None] < HEADS)
    if log_totals_ptr is not None:
        tl.store(log_totals_ptr + results, best + tl.log2(total), lanes < HEADS)
