"""Cuts a prefill step into passes, each of which takes one form of attention and fits the scratch memory.

Gathering reads `index_topk` wide rows for every query. Masking works through all of a sequence's keys, but they are
a third as wide and a whole tile of queries shares them. So masking wins until a sequence is several `index_topk` long.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from core.api import AttentionNeed, HostBatch

# Costs are in multiply-adds. They are estimates from the arithmetic, not timings.
_PASS_COST = 3e10
# With fewer heads, gathering waits for memory and gets no faster.
_LEAST_GATHERED_HEADS = 64
_MASKED_TILE = 128


@dataclass(frozen=True, slots=True)
class Piece:
    """Consecutive queries of one sequence."""

    row: int
    queries: int
    length: int
    """Up to the last of them."""


@dataclass(frozen=True, slots=True)
class Pass:
    masks: bool
    pieces: list[Piece]


Fits = Callable[[bool, Sequence[Piece]], bool]
"""Whether a pass of these pieces, masked or not, has room."""


def plan_passes(need: AttentionNeed, batch: HostBatch, fits: Fits) -> list[Pass]:
    passes: list[Pass] = []
    for whole in map(Piece, batch.rows.tolist(), np.diff(batch.query_starts).tolist(), batch.lengths.tolist()):
        saving = _masking_saves(need, whole)
        wanted = passes[-1].masks if passes and abs(saving) < _PASS_COST else saving > 0
        masks = wanted and fits(True, [Piece(whole.row, min(whole.queries, _MASKED_TILE), whole.length)])
        for piece in _cut(whole, masks, fits):
            if passes and passes[-1].masks == masks and fits(masks, [*passes[-1].pieces, piece]):
                passes[-1].pieces.append(piece)
            else:
                passes.append(Pass(masks, [piece]))
    return passes


def _masking_saves(need: AttentionNeed, piece: Piece) -> float:
    seen = piece.length - piece.queries / 2
    up_projection = need.heads * need.latent_dim * (need.head_dim - need.rope_dim + need.value_dim)
    per_pick = max(need.heads, _LEAST_GATHERED_HEADS) * (2 * need.latent_dim + need.rope_dim)
    gathered = piece.queries * (up_projection + min(seen, need.index_topk) * per_pick)
    padded = -(-piece.queries // _MASKED_TILE) * _MASKED_TILE
    return gathered - piece.length * up_projection - padded * seen * need.heads * (need.head_dim + need.value_dim)


def _cut(whole: Piece, masks: bool, fits: Fits) -> Iterator[Piece]:
    """Into the fewest even pieces that each fit a pass."""
    size, count = whole.queries, 1
    while size > 1 and not fits(masks, [Piece(whole.row, size, whole.length)]):
        count += 1
        size = -(-whole.queries // count)
    for done in range(0, whole.queries, size):
        queries = min(size, whole.queries - done)
        yield Piece(whole.row, queries, whole.length - whole.queries + done + queries)
