"""Triton device functions for an indexer's top-k. They avoid a sort by bisecting for the k-th score.

Scores are compared as *ranks*: integers with the same order. Among equal scores, the earlier positions are selected.

A `query` is the tuple `(scores_ptr, scored, seen, tree_start)`: its row of float32 scores, padded to a multiple of 16,
how many of those were written, how many positions it sees, and the position at which its row of the tree mask begins.
`tree_ptr` is that row, or None.
"""

import triton
import triton.language as tl

_HIDDEN = tl.constexpr(-(2**31))
"""The rank of a masked position, which is below the rank of any float."""


@triton.jit
def load_ranks(query: tl.tuple, tree_ptr: tl.tensor, start: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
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
        counts += (load_ranks(query, tree_ptr, start, BLOCK) > rank).to(tl.int32)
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
        best = tl.maximum(best, load_ranks(query, tree_ptr, start, HELD))
    floor, _ = _cut(best, TOPK)
    found = tl.full([], 0, tl.int32)
    for start in range(0, query[2], HELD // 2):
        ranks = load_ranks(query, tree_ptr, start, HELD // 2)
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


@triton.jit
def find_cut(
    query: tl.tuple, tree_ptr: tl.tensor, spare_ptr: tl.tensor, TOPK: tl.constexpr, HELD: tl.constexpr
) -> tl.tuple:
    """Return the rank that a selected position must reach, and how many positions of exactly that rank to select.

    `HELD` ranks, at least `2 * TOPK`, stay in registers. A query that sees more needs that many floats at `spare_ptr`.
    """
    seen = query[2]
    cut, above = tl.full([], _HIDDEN, tl.int32), tl.full([], 0, tl.int32)
    if seen > HELD:
        cut, above = _cut_long(query, tree_ptr, spare_ptr, TOPK, HELD)
    elif seen > HELD // 2:
        cut, above = _cut(load_ranks(query, tree_ptr, 0, HELD), TOPK)
    elif seen > TOPK:
        cut, above = _cut(load_ranks(query, tree_ptr, 0, HELD // 2), TOPK)
    return cut, tl.where(cut == _HIDDEN, 0, TOPK - above)


@triton.jit
def pick(ranks: tl.tensor, cut: tl.tensor, ties: tl.tensor, taken: tl.tensor) -> tl.tuple:
    """Select from the next block of ranks, given what `find_cut` returned and how many earlier blocks have `taken`.

    Returns which are selected, the index of each among all that are, and the `ties` and `taken` for the next block.
    """
    # One scan counts the ranks above the threshold in the low 16 bits, and the ties in the high 16.
    kinds = (ranks > cut).to(tl.int32) + ((ranks == cut).to(tl.int32) << 16)
    running, total = tl.cumsum(kinds), tl.sum(kinds)
    picked = (ranks > cut) | ((ranks == cut) & (running >> 16 <= ties))
    offsets = taken + (running & 0xFFFF) + tl.minimum(running >> 16, ties) - 1
    tied = tl.minimum(total >> 16, ties)
    return picked, offsets, ties - tied, taken + (total & 0xFFFF) + tied
