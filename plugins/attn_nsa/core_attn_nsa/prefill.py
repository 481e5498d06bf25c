"""Sparse MLA for the prefill phase."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from core.api import AttentionBatch, AttentionNeed, BuildContext, HostBatch, IndexQueries
from core_attn_nsa import SCRATCH_BYTES
from core_attn_nsa.cache import SparseCache
from core_attn_nsa.gathered import Gathered
from core_attn_nsa.indexer import Indexer, Queries
from core_attn_nsa.kernel import Kernel
from core_attn_nsa.masked import Masked, Tiles
from core_attn_nsa.passes import Pass, plan_passes
from core_attn_nsa.scratch import PADDING_BYTES, Scratch


@dataclass(frozen=True, slots=True)
class _Uploaded:
    """The metadata of one pass, on the device."""

    tokens: slice
    longest: int
    rows: Tensor
    """The request index of each token."""
    lengths: Tensor
    """The KV length that each token sees, including itself."""
    score_starts: Tensor
    """The boundaries of the indexer's query tiles."""
    tiles: Tiles | None
    """The query tiles of masked attention, or None if the pass uses gathered attention."""


class Prefill(Kernel):
    """Splits a prefill step into passes, and runs the indexer and then masked or gathered attention for each."""

    def __init__(self, need: AttentionNeed, context: BuildContext, gathered: Gathered, masked: Masked | None) -> None:
        """Build the kernel. If `masked` is None, every pass uses gathered attention."""
        super().__init__(need, context)
        self._indexer, self._gathered, self._masked = Indexer(need, context), gathered, masked
        self._scratch = Scratch(SCRATCH_BYTES - gathered.held_bytes - PADDING_BYTES, context.device)
        self._passes: list[_Uploaded] = []

    def plan(self, batch: HostBatch) -> None:
        self._passes = []
        for each in plan_passes(self.need, batch, self._fits):
            self._passes.append(self._upload(each, self._passes[-1].tokens.stop if self._passes else 0, batch))

    def run_sharing(
        self,
        queries: Tensor,
        index: Callable[[], IndexQueries] | None,
        cache: SparseCache,
        w_k: Tensor,
        w_v: Tensor,
        batch: AttentionBatch,
        out: Tensor,
        picks: Tensor | None,
    ) -> None:
        pools, scratch, indexer = cache.pools, self._scratch, self._indexer
        index_queries = index() if index and any(each.longest > self.need.index_topk for each in self._passes) else None
        for each in self._passes:
            scratch.reset()
            own = each.tokens
            located = Queries(batch.page_table, each.rows, each.lengths, 1, each.longest, None, each.score_starts)
            kept = None if picks is None else picks[own]
            reused = None if index else kept
            choice = located, index_queries[own] if index_queries else None, pools.index_keys, scratch, kept
            if self._masked and each.tiles:
                mask = indexer.mask(*choice) if reused is None else indexer.kept_mask(located, reused)
                self._masked.run(queries[own], pools, w_k, w_v, each.lengths, each.tiles, mask, scratch, out[own])
            else:
                picked = indexer.picks(*choice) if reused is None else indexer.kept_picks(located, reused)
                self._gathered.run(queries[own], pools, w_k, w_v, picked, scratch, out[own])

    def _fits(self, planned: Pass) -> bool:
        room = self._scratch.size - planned.tokens * self._indexer.bytes_per_token(planned.longest)
        if planned.masks:
            if self.need.shares_picks and not self._indexer.can_keep_mask(planned.longest):
                return False
            return self._masked is not None and planned.keys * self._masked.bytes_per_key <= room
        return planned.tokens <= min(self._gathered.most_tokens, room // self._gathered.bytes_per_token)

    def _upload(self, planned: Pass, first: int, batch: HostBatch) -> _Uploaded:
        rows, counts, lengths = np.array([(each.row, each.queries, each.length) for each in planned.pieces]).T
        ends = counts.cumsum()
        tokens = np.arange(ends[-1])
        within = tokens - (ends - counts).repeat(counts)

        def bounds(tile: int) -> NDArray[np.int64]:
            return np.append(tokens[within % tile == 0], len(tokens))

        arrays = [rows.repeat(counts), (lengths - counts + 1).repeat(counts) + within, bounds(self._indexer.tile)]
        if self._masked and planned.masks:
            starts, padded = bounds(self._masked.tile), np.array([each.keys for each in planned.pieces])
            key_starts, page_size = padded.cumsum() - padded, self.need.page_size
            # Pad with the sequence's own last key: a NaN from another request would propagate even if masked.
            positions = np.minimum(np.arange(padded.sum()) - key_starts.repeat(padded), (lengths - 1).repeat(padded))
            slots = batch.page_table[rows.repeat(padded), positions // page_size] * page_size + positions % page_size
            arrays += [starts, key_starts.repeat(counts)[starts[:-1]], slots]
        joined = torch.from_numpy(np.concatenate(arrays, dtype=np.int32))
        if self.context.device.type == "cuda":
            joined = joined.pin_memory().to(self.context.device, non_blocking=True)
        token_rows, token_lengths, score_starts, *rest = joined.split_with_sizes(list(map(len, arrays)))
        own, tiles = slice(first, first + len(tokens)), Tiles(*rest) if rest else None
        return _Uploaded(own, planned.longest, token_rows, token_lengths, score_starts, tiles)
