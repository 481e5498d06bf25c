"""Splits an MLA prefill step into passes. Each uses the absorbed or the expanded form, and fits the scratch buffer.

Expanding costs an up-projection for every key, and absorbing costs one for every query. But absorbed attention works on
vectors about three times as wide, so it is cheaper only when a few queries follow a long prefix.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from core.api import AttentionNeed, HostBatch, dtype_bytes

KEY_BLOCK = 128
"""In the expanded form, each sequence's keys are padded to a multiple of this."""
# Costs are in multiply-adds of the expanded form.
_ABSORBED_SLOWDOWN = 1.5
_PASS_COST = 1e10
# Expanded attention has no split-KV, so it needs this many (query, head) pairs to fill a GPU.
_BUSY_PAIRS = 128 * 128


@dataclass(frozen=True, slots=True)
class Pass:
    """A range of consecutive sequences that run together, in the absorbed form if `absorbs` and otherwise expanded."""

    absorbs: bool
    sequences: range
    tokens: slice
    most_queries: int
    heads: int
    """The number of heads to process at a time, so that they fit the scratch buffer."""


def key_blocks(lengths: NDArray[np.int32]) -> NDArray[np.int32]:
    """Return the number of `KEY_BLOCK` blocks that each sequence's keys fill."""
    return -(-lengths // KEY_BLOCK)


def plan_passes(need: AttentionNeed, batch: HostBatch, scratch_bytes: int) -> list[Pass]:
    """Split a prefill batch into passes that each fit in `scratch_bytes`."""
    if not len(batch.lengths):
        return []
    elements = scratch_bytes // dtype_bytes(need.dtype)
    queries, keys = np.diff(batch.query_starts), KEY_BLOCK * key_blocks(batch.lengths).astype(np.int64)
    key_width = need.head_dim - need.rope_dim + need.value_dim

    def expandable_heads(keys: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.clip((elements // keys - need.rope_dim) // key_width, 0, need.heads)

    def make(absorbs: bool, first: int, last: int) -> Pass:
        start, stop = int(batch.query_starts[first]), int(batch.query_starts[last])
        # The absorbed form stores both the queries and the outputs at the latent's width.
        room = elements // (2 * need.latent_dim * (stop - start))
        room = room if absorbs else int(expandable_heads(keys[first:last].sum()))
        heads = -(-need.heads // -(-need.heads // max(room, 1)))  # Divide the heads evenly over the fewest rounds.
        return Pass(absorbs, range(first, last), slice(start, stop), int(queries[first:last].max()), heads)

    passes = []
    for absorbs, first, last in _runs(_absorbing_saves(need, queries, batch.lengths, expandable_heads(keys))):
        sizes = 2 * need.latent_dim * queries if absorbs else (key_width + need.rope_dim) * keys
        passes += [make(absorbs, *part) for part in _pack(sizes.tolist(), first, last, elements // need.heads)]
    return passes


def _absorbing_saves(
    need: AttentionNeed, queries: NDArray[np.int32], lengths: NDArray[np.int32], heads_at_once: NDArray[np.int64]
) -> list[float]:
    """Estimate the multiply-adds that absorbing saves for each sequence. It is negative where expanding is cheaper."""
    scores = queries * (lengths - queries / 2)
    # A sequence so long that it is expanded a few heads at a time runs alone, and may not fill the GPU.
    idling = np.where(heads_at_once < need.heads, _BUSY_PAIRS / np.maximum(queries * heads_at_once, 1), 1).clip(min=1)
    expanding = float(need.latent_dim * (need.head_dim - need.rope_dim + need.value_dim)) * (lengths - queries)
    expanded = expanding + idling * scores * (need.head_dim + need.value_dim)
    absorbed = _ABSORBED_SLOWDOWN * scores * (2 * need.latent_dim + need.rope_dim)
    savings: list[float] = np.where(heads_at_once > 0, need.heads * (expanded - absorbed), np.inf).tolist()
    return savings


def _runs(savings: list[float]) -> Iterator[tuple[bool, int, int]]:
    """Yield `(absorbs, first, last)` ranges of sequences. Switch form once not switching has cost more than a pass."""
    absorbs, first, excess_cost = savings[0] > 0, 0, 0.0
    for index, saving in enumerate(savings):
        excess_cost = max(0.0, excess_cost + (-saving if absorbs else saving))
        if excess_cost > _PASS_COST:
            yield absorbs, first, index
            absorbs, first, excess_cost = not absorbs, index, 0.0
    yield absorbs, first, len(savings)


def _pack(sizes: list[int], first: int, last: int, limit: int) -> Iterator[tuple[int, int]]:
    """Yield ranges of consecutive sequences whose sizes sum to at most `limit`. A larger sequence gets its own
    range.
    """
    total = 0
    for index in range(first, last):
        if total and total + sizes[index] > limit:
            yield first, index
            first, total = index, 0
        total += sizes[index]
    yield first, last
