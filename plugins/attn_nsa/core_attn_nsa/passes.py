"""Splits a sparse prefill step into passes. Each uses gathered or masked attention, and fits the scratch buffer.

Gathered attention reads `index_topk` full-width latents for every query. Masked attention processes all of a sequence's
keys, but they are a third as wide and a whole tile of queries shares them. Masking is therefore cheaper until a
sequence is several times `index_topk` long.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from core.api import AttentionNeed, HostBatch
from core.api.kernels.launch import ceil_div
from core_attn_nsa.tiling import KEY_BLOCK

# Costs are in multiply-adds. They are estimates from the arithmetic, not timings.
_PASS_COST = 3e10
# With fewer heads than this, gathered attention is memory-bound and gets no faster.
_LEAST_GATHERED_HEADS = 64
_MASKED_TILE = 128


@dataclass(frozen=True, slots=True)
class Piece:
    """A range of consecutive queries of one sequence."""

    row: int
    """The request index of the sequence."""
    queries: int
    length: int
    """The KV length up to and including the last of these queries."""

    @property
    def keys(self) -> int:
        """The KV length padded to whole key blocks, as masked attention stores it."""
        return ceil_div(self.length, KEY_BLOCK) * KEY_BLOCK


@dataclass(frozen=True, slots=True)
class Pass:
    """Pieces that run together, with masked attention if `masks` and otherwise with gathered attention."""

    masks: bool
    pieces: tuple[Piece, ...] = ()
    tokens: int = 0
    longest: int = 0
    keys: int = 0

    def plus(self, piece: Piece) -> "Pass":
        totals = self.tokens + piece.queries, max(self.longest, piece.length), self.keys + piece.keys
        return Pass(self.masks, (*self.pieces, piece), *totals)


def plan_passes(need: AttentionNeed, batch: HostBatch, fits: Callable[[Pass], bool]) -> list[Pass]:
    """Split a prefill batch into passes that satisfy `fits`.

    It switches between masked and gathered attention once not switching has cost more than an extra pass would.
    """
    passes: list[Pass] = []
    excess_cost = 0.0
    for whole in map(Piece, batch.rows.tolist(), np.diff(batch.query_starts).tolist(), batch.lengths.tolist()):
        saving = _masking_saves(need, whole)
        masks = passes[-1].masks if passes else saving > 0
        excess_cost = max(excess_cost + (-saving if masks else saving), 0.0)
        if excess_cost > _PASS_COST:
            masks, excess_cost = not masks, 0.0
        one_tile = Piece(whole.row, min(whole.queries, _MASKED_TILE), whole.length)
        empty = Pass(masks and fits(Pass(True).plus(one_tile)))
        for piece in _split(whole, empty, fits):
            if passes and passes[-1].masks == empty.masks and fits(longer := passes[-1].plus(piece)):
                passes[-1] = longer
            else:
                passes.append(empty.plus(piece))
    return passes


def _masking_saves(need: AttentionNeed, piece: Piece) -> float:
    """Estimate the multiply-adds that masked attention saves. It is negative where gathering is cheaper."""
    seen = piece.length - piece.queries / 2
    up_projection = need.heads * need.latent_dim * (need.head_dim - need.rope_dim + need.value_dim)
    per_pick = max(need.heads, _LEAST_GATHERED_HEADS) * (2 * need.latent_dim + need.rope_dim)
    gathered = piece.queries * (up_projection + min(seen, need.index_topk) * per_pick)
    padded = ceil_div(piece.queries, _MASKED_TILE) * _MASKED_TILE
    return gathered - piece.length * up_projection - padded * seen * need.heads * (need.head_dim + need.value_dim)


def _split(whole: Piece, empty: Pass, fits: Callable[[Pass], bool]) -> Iterator[Piece]:
    """Split `whole` into the fewest pieces of about equal size that each fit in a pass."""
    size, count = whole.queries, 1
    while size > 1 and not fits(empty.plus(Piece(whole.row, size, whole.length))):
        count += 1
        size = ceil_div(whole.queries, count)
    for done in range(0, whole.queries, size):
        queries = min(size, whole.queries - done)
        yield Piece(whole.row, queries, whole.length - whole.queries + done + queries)
