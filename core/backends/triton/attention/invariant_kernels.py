"""The batch-invariant GQA kernels. Every phase runs the same tile over the same blocks of keys.

Blocks, and *segments* of several blocks, begin at fixed positions of a sequence. A query's softmax state is computed
for each segment from scratch, and the segments are merged in order. A block or segment that the query cannot see leaves
its state exactly as it was. So the bits do not depend on the other queries of the tile, nor on whether one program
takes all segments or, to fill the GPU, each takes a few. Compile them with `enable_fp_fusion=False`.
"""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs
from core.backends.triton.attention.columns import load_columns, store_columns
from core.backends.triton.attention.gqa_kernels import attend
from core.backends.triton.attention.softmax import empty_state, state_with_sinks


@triton.jit
def _first_state(sinks_ptr: tl.tensor, heads: tl.tensor, BLOCK_DIM: tl.constexpr) -> tl.tuple:
    if sinks_ptr is None:
        state = empty_state(heads.shape[0], BLOCK_DIM)
    else:
        state = state_with_sinks(tl.load(sinks_ptr + heads), heads >= 0, BLOCK_DIM)
    return state


@triton.jit
def _merge(state: tl.tuple, segment: tl.tuple) -> tl.tuple:
    """Add a segment's softmax state to that of the segments before it. It is elementwise, so layouts do not matter."""
    row_max = tl.maximum(state[0], segment[0])
    kept, added = tl.exp2(state[0] - row_max), tl.exp2(segment[0] - row_max)
    return row_max, state[1] * kept + segment[1] * added, state[2] * kept[:, None] + segment[2] * added[:, None]


@triton.jit
def _output(state: tl.tuple, value_scale: tl.tensor) -> tl.tensor:
    _, total, weighted = state
    if value_scale is not None:
        weighted *= value_scale
    return weighted * tl.div_rn(tl.full(total.shape, 1.0, tl.float32), tl.where(total > 0, total, 1.0))[:, None]


@triton.jit(
    do_not_specialize=["table_stride", "most_segments"],
    do_not_specialize_on_alignment=["rows_ptr", "lengths_ptr", "query_starts_ptr"],
)
def attend_segments(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    summaries_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    most_segments: tl.tensor,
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
    SEGMENT: tl.constexpr,
) -> None:
    """Attend a block of one sequence's (query, head) pairs of one KV head. Axis 1 of the grid counts those blocks.

    With `summaries`, each sequence has one query, and axis 1 splits its segments. Their states are then stored for
    `merge_segments`: the weighted values in `out`, `[tokens, heads, most_segments, DIM]`, and the rest in `summaries`.
    """
    await_inputs(BRIEF=True)
    kv_head, sequence = tl.program_id(0), tl.program_id(2)
    if summaries_ptr is None:
        # The last blocks see the most keys, so they start first.
        first, split, splits = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_PAIRS, 0, 1
    else:
        first, split, splits = 0, tl.program_id(1), tl.num_programs(1)
    query_start = tl.load(query_starts_ptr + sequence)
    count = tl.load(query_starts_ptr + sequence + 1) - query_start
    if first >= count * GROUP:
        return
    prefix = tl.load(lengths_ptr + sequence) - count
    pages_ptr = table_ptr + tl.load(rows_ptr + sequence).to(tl.int64) * table_stride
    pairs = first + tl.arange(0, BLOCK_PAIRS)
    indices, heads = tl.minimum(pairs // GROUP, count - 1), kv_head * GROUP + pairs % GROUP
    tokens, real = (query_start + indices).to(tl.int64), pairs < count * GROUP
    q = load_columns(queries_ptr + tokens * query_stride + heads * DIM, DIM, BLOCK_DIM)
    results = tokens * KV_HEADS * GROUP + heads

    oldest = tl.maximum(prefix + first // GROUP + 1 - WINDOW, 0) if WINDOW else 0
    stop = prefix + tl.minimum((first + BLOCK_PAIRS - 1) // GROUP + 1, count)
    state = _first_state(sinks_ptr, heads, BLOCK_DIM)
    for segment in range(oldest // SEGMENT + split, tl.cdiv(stop, SEGMENT), splits):
        own = attend(
            empty_state(BLOCK_PAIRS, BLOCK_DIM), q, prefix + indices,
            keys_ptr + kv_head * DIM, values_ptr + kv_head * DIM, pages_ptr,
            tl.maximum(segment * SEGMENT, oldest // BLOCK_KEYS * BLOCK_KEYS), tl.minimum((segment + 1) * SEGMENT, stop),
            scale, KV_HEADS * DIM, DIM, PAGE_SIZE, WINDOW, BLOCK_KEYS, MASKED=True, oldest=oldest if WINDOW else None,
        )  # fmt: skip
        if summaries_ptr is None:
            state = _merge(state, own)
        else:
            places = results * most_segments + segment - oldest // SEGMENT
            tl.store(summaries_ptr + 2 * places, own[0], real)
            tl.store(summaries_ptr + 2 * places + 1, own[1], real)
            store_columns(out_ptr + places * DIM, own[2], real, DIM)
    if summaries_ptr is None:
        store_columns(out_ptr + results * DIM, _output(state, value_scale), real, DIM)


@triton.jit(do_not_specialize=["most_segments"], do_not_specialize_on_alignment=["lengths_ptr"])
def merge_segments(
    parts_ptr: tl.tensor,
    summaries_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    most_segments: tl.tensor,
    value_scale: tl.tensor,
    sinks_ptr: tl.tensor,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    """Merge the stored segments of one head of one sequence's query, as `attend_segments` otherwise does itself."""
    await_inputs(BRIEF=True)
    heads, sequence = tl.program_id(0) + tl.arange(0, 1), tl.program_id(1)
    results = sequence.to(tl.int64) * tl.num_programs(0) + heads
    length = tl.load(lengths_ptr + sequence)
    oldest = tl.maximum(length - WINDOW, 0) if WINDOW else 0
    state = _first_state(sinks_ptr, heads, BLOCK_DIM)
    for segment in range(tl.cdiv(length, SEGMENT) - oldest // SEGMENT):
        places = results * most_segments + segment
        row_max, total = tl.load(summaries_ptr + 2 * places), tl.load(summaries_ptr + 2 * places + 1)
        state = _merge(state, (row_max, total, load_columns(parts_ptr + places * DIM, DIM, BLOCK_DIM)))
    store_columns(out_ptr + results * DIM, _output(state, value_scale), heads >= 0, DIM)
