"""The launcher of the indexer's two Triton kernels, which score the cached positions and select the top k."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from core.api import AttentionNeed, BuildContext, IndexQueries, picks_width
from core.api.kernels.launch import ceil_div, launches_early, multiprocessors
from core_attn_nsa.kernels.scores import score
from core_attn_nsa.kernels.selection import select
from core_attn_nsa.pools import Pool
from core_attn_nsa.scratch import Scratch
from core_attn_nsa.tiling import power_of_two, pressure

_BLOCK_KEYS = 64
# Lengths in a decoding batch may be far apart, and the longest must not be left to one program.
_LEAST_DECODE_SPLITS = 8


@dataclass(frozen=True, slots=True)
class Queries:
    """The batch metadata of the indexer's queries: sequences with `each` queries apiece.

    In prefill, every token is passed as a separate sequence that ends with that token.
    """

    table: Tensor
    rows: Tensor
    """The request index of each sequence, which is its row in the page table `table`."""
    lengths: Tensor
    each: int
    longest: int
    """An upper bound on the sequence lengths, which holds for every replay of a CUDA graph."""
    tree: Tensor | None = None
    tile_starts: Tensor | None = None
    """In prefill, the boundaries of the tiles of tokens. The tokens of a tile belong to one request."""

    @property
    def tokens(self) -> int:
        return self.rows.shape[0] * self.each


@dataclass(frozen=True, slots=True)
class Picks:
    """The top-k KV cache slots that the indexer selected for each query."""

    slots: Tensor
    """The selected slots, `[tokens, index_topk]`, padded with -1."""
    counts: Tensor
    """The number of slots that each query selected."""
    chain: int
    """The number of queries in each causal chain, in which a query sees one more position than the one before it."""


class Indexer:
    """Selects the top-k positions for each query, as a list of slots (`picks`) or as a bit mask (`mask`).

    Either goes to the scratch buffer or, if later layers reuse it, to `kept`: these queries' rows of core's `picks`.
    """

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        self._topk = need.index_topk
        self._programs = 4 * multiprocessors(context.device)
        self.tile = 1 if need.phase == "decode" else max(4 // pressure(need), 1)
        """The number of queries that one program scores together."""
        shared = {"TOPK": need.index_topk, "PAGE_SIZE": need.page_size}
        self._score = shared | {
            "HEADS": need.index_heads,
            "DIM": need.index_dim,
            "ROPE": need.rope_dim,
            "INTERLEAVED": need.index_rope == "interleaved",
            "BLOCK_QUERIES": self.tile,
            "BLOCK_KEYS": _BLOCK_KEYS,
            "num_warps": 4 if need.device == "sm90" or self.tile == 1 else 8,
            # Page table loads use half of the stages. With a tile of queries, more stages would leave no room for a
            # second program on the SM.
            "num_stages": 2 if pressure(need) > 1 else 5 if self.tile == 1 else 3,
        }
        block = max(power_of_two(need.index_topk), 32)
        self._held = 4 * block
        self._select: dict[str, Any] = shared | {"BLOCK": block, "HELD": self._held, "num_warps": 8, "maxnreg": 128}

    def bytes_per_token(self, longest: int) -> int:
        """Return the scratch memory per query: its scores, and the larger of its slot list and its mask."""
        return 4 * (self._score_stride(longest) + max(self._topk + 1, self._mask_stride(longest)))

    def picks(
        self, queries: Queries, index: IndexQueries | None, keys: Pool, scratch: Scratch, kept: Tensor | None = None
    ) -> Picks:
        """Return each query's top-k slots. `index` may be None if no sequence is longer than `index_topk`."""
        room = scratch.take(torch.int32, queries.tokens, self._topk + 1) if kept is None else kept
        picks = self.kept_picks(queries, room)
        self._choose(queries, self._scores(queries, index, keys, scratch), picks.slots, picks.counts, None)
        return picks

    def kept_picks(self, queries: Queries, kept: Tensor) -> Picks:
        """Return the slots that `picks` left in `kept`: those of all queries end to end, and then their counts."""
        tokens, flat = queries.tokens, kept.view(-1)
        slots, counts = flat[: tokens * self._topk].view(tokens, self._topk), flat[tokens * self._topk :][:tokens]
        return Picks(slots, counts, queries.each if queries.tree is None else 1)

    def mask(
        self, queries: Queries, index: IndexQueries | None, keys: Pool, scratch: Scratch, kept: Tensor | None = None
    ) -> Tensor:
        """Return each query's top-k as one bit per position. A query that selects all it sees has an unwritten row."""
        room = scratch.take(torch.int32, queries.tokens, self._mask_stride(queries.longest)) if kept is None else kept
        mask = self.kept_mask(queries, room)
        if queries.longest > self._topk:
            self._choose(queries, self._scores(queries, index, keys, scratch), None, None, mask)
        return mask

    def kept_mask(self, queries: Queries, kept: Tensor) -> Tensor:
        """Return the mask that `mask` left in `kept`."""
        stride = self._mask_stride(queries.longest)
        return kept.view(-1)[: queries.tokens * stride].view(queries.tokens, stride)

    def can_keep_mask(self, longest: int) -> bool:
        """Whether a row of core's `picks` holds the mask of a sequence this long."""
        return self._mask_stride(longest) <= picks_width(self._topk)

    def _score_stride(self, longest: int) -> int:
        if longest <= self._topk:
            return 16
        return 16 * ceil_div(longest, 16) + (self._held if longest > self._held else 0)

    def _mask_stride(self, longest: int) -> int:
        return ceil_div(longest, 32)

    def _scores(self, queries: Queries, index: IndexQueries | None, keys: Pool, scratch: Scratch) -> Tensor:
        scores = scratch.take(torch.float32, queries.tokens, self._score_stride(queries.longest))
        if index is None or queries.longest <= self._topk:
            return scores
        if queries.tile_starts is None:
            tiles, least = queries.rows.shape[0] * ceil_div(queries.each, self.tile), _LEAST_DECODE_SPLITS
        else:
            tiles, least = queries.tile_starts.shape[0] - 1, 1
        splits = min(max(ceil_div(self._programs, tiles), least), ceil_div(queries.longest, self.tile * _BLOCK_KEYS))
        score[tiles, splits](
            index.queries,
            index.weights,
            index.positions,
            index.cos_sin,
            keys.values,
            keys.scales,
            scores,
            queries.table,
            queries.rows,
            queries.lengths,
            queries.tile_starts,
            scores.stride(0),
            queries.table.stride(0),
            queries.each,
            **self._score,
            launch_pdl=launches_early(),
        )
        return scores

    def _choose(
        self, queries: Queries, scores: Tensor, slots: Tensor | None, counts: Tensor | None, mask: Tensor | None
    ) -> None:
        select[(queries.tokens,)](
            scores,
            slots,
            counts,
            mask,
            queries.table,
            queries.rows,
            queries.lengths,
            None if queries.tree is None else queries.tree.view(torch.int8),
            scores.stride(0),
            self._mask_stride(queries.longest),
            queries.table.stride(0),
            queries.each,
            0 if queries.tree is None else queries.tree.shape[2],
            **self._select,
            launch_pdl=launches_early(),
        )
