"""Sparse MLA for the decode and verify phases."""

from collections.abc import Callable

from torch import Tensor

from core.api import AttentionBatch, AttentionNeed, BuildContext, HostBatch, IndexQueries
from core_attn_nsa import SCRATCH_BYTES
from core_attn_nsa.cache import SparseCache
from core_attn_nsa.gathered import Gathered
from core_attn_nsa.indexer import Indexer, Queries
from core_attn_nsa.kernel import Kernel
from core_attn_nsa.scratch import PADDING_BYTES, Scratch


class Decode(Kernel):
    """Runs the indexer, then attends to the selected slots, for decode and verify.

    A CUDA graph's buffers are sized for the longest possible sequence, but its kernels stop at the actual lengths.
    """

    def __init__(self, need: AttentionNeed, context: BuildContext, gathered: Gathered) -> None:
        super().__init__(need, context)
        self._indexer, self._gathered = Indexer(need, context), gathered
        tokens = context.max_sequences if need.phase == "decode" else context.max_tokens
        # Page tables reach a little past the context.
        wanted = (tokens + 1) * self._bytes_per_token(context.context_length + 2 * need.page_size)
        self._scratch = Scratch(min(wanted, SCRATCH_BYTES - gathered.held_bytes - PADDING_BYTES), context.device)
        self._all_short = False

    def plan(self, batch: HostBatch) -> None:
        self._all_short = not batch.captured and int(batch.lengths.max(initial=0)) <= self.need.index_topk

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
        if not (sequences := batch.rows.shape[0]):
            return
        each, topk, scratch = queries.shape[0] // sequences, self.need.index_topk, self._scratch
        longest = topk if self._all_short else batch.page_table.shape[1] * self.need.page_size
        index_queries = index() if index and longest > topk else None
        at_once = max(min(scratch.size // self._bytes_per_token(longest), self._gathered.most_tokens) // each, 1)
        for first in range(0, sequences, at_once):
            scratch.reset()
            part, own = slice(first, first + at_once), slice(first * each, (first + at_once) * each)
            tree = None if batch.tree is None else batch.tree[part]
            located = Queries(batch.page_table, batch.rows[part], batch.lengths[part], each, longest, tree)
            kept = None if picks is None else picks[own]
            if index is None and kept is not None:
                picked = self._indexer.kept_picks(located, kept)
            else:
                asking = index_queries[own] if index_queries else None
                picked = self._indexer.picks(located, asking, cache.pools.index_keys, scratch, kept)
            self._gathered.run(queries[own], cache.pools, w_k, w_v, picked, scratch, out[own])

    def _bytes_per_token(self, longest: int) -> int:
        return self._indexer.bytes_per_token(longest) + self._gathered.bytes_per_token
