"""The indexer's scoring kernel, which scores every position up to each query's own."""

import triton
import triton.language as tl

from core.api.kernels.attention import slots_of, swap_neighbours
from core.api.kernels.launch import await_inputs
from core_attn_nsa.kernels.common import partners, positions_up_to, rotate_index, widen


@triton.jit(
    do_not_specialize=["table_stride", "each"],
    do_not_specialize_on_alignment=["positions_ptr", "table_ptr", "rows_ptr", "lengths_ptr", "tile_starts_ptr"],
)
def score(
    queries_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    key_scales_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    tile_starts_ptr: tl.tensor,
    score_stride: tl.tensor,
    table_stride: tl.tensor,
    each: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TOPK: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Score one tile of a sequence's queries against one split of its index keys.

    The splits follow the sequence's length on the device. A tile that will select every position is skipped.
    """
    await_inputs(BRIEF=True)
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # Start with the longest.
    if tile_starts_ptr is None:
        tiles = tl.cdiv(each, BLOCK_QUERIES)
        first = tile // tiles * each + tile % tiles * BLOCK_QUERIES
        count = tl.minimum(each - tile % tiles * BLOCK_QUERIES, BLOCK_QUERIES)
    else:
        first = tl.load(tile_starts_ptr + tile)
        count = tl.load(tile_starts_ptr + tile + 1) - first
    seen = positions_up_to(first + count - 1, lengths_ptr, each)
    # Give a split at least as many keys as the query rows that it must load.
    split_size = tl.maximum(tl.cdiv(seen, tl.num_programs(1) * BLOCK_KEYS), BLOCK_QUERIES) * BLOCK_KEYS
    start = tl.program_id(1) * split_size
    if (seen <= TOPK) | (start >= seen):
        return
    stop = tl.minimum(start + split_size, seen)
    pages_ptr = table_ptr + tl.load(rows_ptr + first // each).to(tl.int64) * table_stride

    dtype: tl.constexpr = queries_ptr.dtype.element_ty
    columns = tl.arange(0, DIM)[None, :]
    tokens = (first + tl.minimum(tl.arange(0, BLOCK_QUERIES), count - 1)).to(tl.int64)
    heads_ptr = queries_ptr + (tokens[:, None, None] * HEADS + tl.arange(0, HEADS)[None, :, None]) * DIM
    raw = tl.load(heads_ptr + columns[None, :, :]).to(tl.float32)
    if INTERLEAVED:
        partner = swap_neighbours(raw)
    else:
        partner = tl.load(heads_ptr + partners(DIM, ROPE)[None, None, :]).to(tl.float32)
    angles_ptr = cos_sin_ptr + tl.load(positions_ptr + tokens).to(tl.int64)[:, None, None] * ROPE
    rotated = rotate_index(raw, partner, angles_ptr, columns[None, :, :], ROPE, INTERLEAVED).to(dtype)
    q = tl.trans(tl.reshape(rotated, [BLOCK_QUERIES * HEADS, DIM]))
    pairs = tl.arange(0, BLOCK_QUERIES * HEADS)[None, :]
    weights = tl.load(weights_ptr + first * HEADS + pairs, pairs < count * HEADS, other=0.0).to(tl.float32)

    queries = tl.arange(0, BLOCK_QUERIES)[None, :]
    scores_ptr += (first + queries).to(tl.int64) * score_stride
    # Tiles are [keys, heads], so that the sum over heads stays within a warp.
    for block in range(start, stop, BLOCK_KEYS):
        positions = block + tl.arange(0, BLOCK_KEYS)
        slots = slots_of(tl.minimum(positions, stop - 1), pages_ptr, PAGE_SIZE).to(tl.int64)
        keys = widen(tl.load(keys_ptr + slots[:, None] * DIM + columns), dtype)
        by_head = tl.maximum(tl.dot(keys, q, input_precision="ieee"), 0.0) * weights
        scores = tl.sum(tl.reshape(by_head, [BLOCK_KEYS, BLOCK_QUERIES, HEADS]), 2)
        if key_scales_ptr is not None:
            scores *= tl.load(key_scales_ptr + slots)[:, None]
        tl.store(scores_ptr + positions[:, None], scores, (positions[:, None] < stop) & (queries < count))
