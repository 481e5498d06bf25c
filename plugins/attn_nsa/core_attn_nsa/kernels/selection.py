"""The indexer's top-k kernel. Among equal scores, the earlier positions are selected."""

import triton
import triton.language as tl

from core.api.kernels.attention import slots_of
from core.api.kernels.launch import await_inputs
from core.api.kernels.top_k import find_cut, load_ranks, pick
from core_attn_nsa.kernels.common import positions_up_to


@triton.jit(
    do_not_specialize=["mask_stride", "table_stride", "each", "span"],
    do_not_specialize_on_alignment=["table_ptr", "rows_ptr", "lengths_ptr", "tree_ptr"],
)
def select(
    scores_ptr: tl.tensor,
    picks_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    tree_ptr: tl.tensor,
    score_stride: tl.tensor,
    mask_stride: tl.tensor,
    table_stride: tl.tensor,
    each: tl.tensor,
    span: tl.tensor,
    TOPK: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    """Select one query's top-k positions. A row of more than `HELD` scores must end in `HELD` spare elements.

    The kernel writes either `picks`, `[tokens, TOPK]` slots padded with -1, and their `counts`; or `mask`, with one bit
    per position. It writes no mask for a query that selects every position.
    """
    await_inputs(BRIEF=True)
    token = tl.num_programs(0) - 1 - tl.program_id(0)  # Start with the longest.
    seen = positions_up_to(token, lengths_ptr, each)
    if mask_ptr is not None:  # noqa: SIM102 - The first test is made at compile time.
        if seen <= TOPK:
            return
    scores_ptr += token.to(tl.int64) * score_stride
    query = scores_ptr, tl.where(seen > TOPK, seen, 0), seen, tl.load(lengths_ptr + token // each) - span
    if tree_ptr is not None:
        tree_ptr += token * span

    cut, ties = find_cut(query, tree_ptr, scores_ptr + score_stride - HELD, TOPK, HELD)

    pages_ptr = table_ptr + tl.load(rows_ptr + token // each).to(tl.int64) * table_stride
    taken = tl.full([], 0, tl.int32)
    for start in range(0, seen, BLOCK):
        picked, offsets, ties, taken = pick(load_ranks(query, tree_ptr, start, BLOCK), cut, ties, taken)
        if mask_ptr is None:
            slots = slots_of(tl.minimum(start + tl.arange(0, BLOCK), seen - 1), pages_ptr, PAGE_SIZE)
            tl.store(picks_ptr + token.to(tl.int64) * TOPK + offsets, slots, picked)
        else:
            bits = tl.reshape(picked.to(tl.int32), [BLOCK // 32, 32]) << tl.arange(0, 32)[None, :]
            words = start // 32 + tl.arange(0, BLOCK // 32)
            tl.store(mask_ptr + token.to(tl.int64) * mask_stride + words, tl.sum(bits, 1), words * 32 < seen)
    if mask_ptr is None:
        rest = tl.arange(0, BLOCK)
        tl.store(picks_ptr + token.to(tl.int64) * TOPK + rest, -1, (rest >= taken) & (rest < TOPK))
        tl.store(counts_ptr + token, taken)
