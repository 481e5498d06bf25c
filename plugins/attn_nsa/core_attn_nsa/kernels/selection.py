"""The indexer's top-k kernel. It avoids a sort by bisecting for the k-th score, then taking everything above it.

Scores are compared as *ranks*: integers with the same order. Among equal scores, the earlier positions are selected.
"""

import triton
import triton.language as tl

from core.api.kernels.launch import await_inputs
from core_attn_nsa.kernels.common import positions_up_to, slots_of

_HIDDEN = tl.constexpr(-(2**31))
"""The rank of a masked position, which is below the rank of any float."""


@triton.jit
def _ranks(query: tl.tuple, tree_ptr: tl.tensor, start: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Load the ranks of `BLOCK` positions from `start`, with `_HIDDEN` for those that the query cannot see."""
    scores_ptr, scored, seen, tree_start = query
    positions = start + tl.arange(0, BLOCK)
    # Round the load mask up to whole vectors. The row of scores is padded to allow this.
    bits = tl.load(scores_ptr + positions, positions < tl.cdiv(scored, 16) * 16, other=0.0).to(tl.int32, bitcast=True)
    visible = positions < seen
    if tree_ptr is not None:
        visible &= tl.load(tree_ptr + positions - tree_start, visible & (positions >= tree_start), other=1) != 0
    return tl.where(visible, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _HIDDEN)


@triton.jit
def _cut(ranks: tl.tensor, TOPK: tl.constexpr) -> tl.tuple:
    """Find the top-k threshold among `ranks`, which are scores as order-preserving integers.

    At least `TOPK` of them reach it, and at most `TOPK` exceed it.
    Returns the threshold, and the number of ranks that exceed it.
    """
    cut, reached, bit = tl.full([], _HIDDEN, tl.int32), tl.full([], TOPK + 1, tl.int32), tl.full([], 31, tl.int32)
    while (bit >= 0) & (reached != TOPK):
        trial = cut ^ (1 << bit)
        count = tl.sum((ranks >= trial).to(tl.int32))
        cut, reached = tl.where(count >= TOPK, trial, cut), tl.where(count >= TOPK, count, reached)
        bit -= 1
    return cut, tl.sum((ranks > cut).to(tl.int32))


@triton.jit
def _count_above(query: tl.tuple, tree_ptr: tl.tensor, rank: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Count the query's ranks that exceed `rank`, reading its scores block by block."""
    counts = tl.zeros([BLOCK], tl.int32)
    for start in range(0, query[2], BLOCK):
        counts += (_ranks(query, tree_ptr, start, BLOCK) > rank).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _cut_long(
    query: tl.tuple, tree_ptr: tl.tensor, spare_ptr: tl.tensor, TOPK: tl.constexpr, HELD: tl.constexpr
) -> tl.tuple:
    """Find the top-k threshold like `_cut`, for more ranks than fit in registers, nearly always in two passes.

    The threshold of the per-lane maxima is a little below the true one, so few ranks reach it. The second pass collects
    those in `spare_ptr`. If they do not fit there, it bisects over the whole row instead.
    """
    best = tl.full([HELD], _HIDDEN, tl.int32)
    for start in range(0, query[2], HELD):
        best = tl.maximum(best, _ranks(query, tree_ptr, start, HELD))
    floor, _ = _cut(best, TOPK)
    found = tl.full([], 0, tl.int32)
    for start in range(0, query[2], HELD // 2):
        ranks = _ranks(query, tree_ptr, start, HELD // 2)
        kept = (ranks >= floor).to(tl.int32)
        offsets = found + tl.cumsum(kept) - 1
        tl.store(spare_ptr + offsets, ranks.to(tl.float32, bitcast=True), (kept != 0) & (offsets < HELD))
        found += tl.sum(kept)
    tl.debug_barrier()
    if found <= HELD:
        lanes = tl.arange(0, HELD)
        spared = tl.where(lanes < found, tl.load(spare_ptr + lanes).to(tl.int32, bitcast=True), _HIDDEN)
        cut, _ = _cut(spared, TOPK)
        cut = tl.maximum(cut, floor)  # A lower threshold would admit ranks that were not collected.
        above = tl.sum((spared > cut).to(tl.int32))
    else:
        cut = tl.full([], _HIDDEN, tl.int32)
        for step in range(32):
            trial = cut ^ (tl.full([], 1, tl.int32) << (31 - step))
            cut = tl.where(_count_above(query, tree_ptr, trial - 1, HELD // 2) >= TOPK, trial, cut)
        above = _count_above(query, tree_ptr, cut, HELD // 2)
    return cut, above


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

    cut, above = tl.full([], _HIDDEN, tl.int32), tl.full([], 0, tl.int32)
    if seen > HELD:
        cut, above = _cut_long(query, tree_ptr, scores_ptr + score_stride - HELD, TOPK, HELD)
    elif seen > HELD // 2:
        cut, above = _cut(_ranks(query, tree_ptr, 0, HELD), TOPK)
    elif seen > TOPK:
        cut, above = _cut(_ranks(query, tree_ptr, 0, HELD // 2), TOPK)
    ties = tl.where(cut == _HIDDEN, 0, TOPK - above)

    pages_ptr = table_ptr + tl.load(rows_ptr + token // each).to(tl.int64) * table_stride
    taken = tl.full([], 0, tl.int32)
    for start in range(0, seen, BLOCK):
        ranks = _ranks(query, tree_ptr, start, BLOCK)
        # One scan counts the ranks above the threshold in the low 16 bits, and the ties in the high 16.
        kinds = (ranks > cut).to(tl.int32) + ((ranks == cut).to(tl.int32) << 16)
        running, total = tl.cumsum(kinds), tl.sum(kinds)
        picked = (ranks > cut) | ((ranks == cut) & (running >> 16 <= ties))
        if mask_ptr is None:
            slots = slots_of(tl.minimum(start + tl.arange(0, BLOCK), seen - 1), pages_ptr, PAGE_SIZE)
            offsets = taken + (running & 0xFFFF) + tl.minimum(running >> 16, ties) - 1
            tl.store(picks_ptr + token.to(tl.int64) * TOPK + offsets, slots, picked)
        else:
            bits = tl.reshape(picked.to(tl.int32), [BLOCK // 32, 32]) << tl.arange(0, 32)[None, :]
            words = start // 32 + tl.arange(0, BLOCK // 32)
            tl.store(mask_ptr + token.to(tl.int64) * mask_stride + words, tl.sum(bits, 1), words * 32 < seen)
        tied = tl.minimum(total >> 16, ties)
        taken += (total & 0xFFFF) + tied
        ties -= tied
    if mask_ptr is None:
        rest = tl.arange(0, BLOCK)
        tl.store(picks_ptr + token.to(tl.int64) * TOPK + rest, -1, (rest >= taken) & (rest < TOPK))
        tl.store(counts_ptr + token, taken)
