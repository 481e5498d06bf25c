"""GQA attention on sgl_kernel's FlashAttention-3, which reads core's page table and lengths as they are."""

import numpy as np
import torch
from sgl_kernel import flash_attn
from torch import Tensor

from core.api import (
    AttentionBatch,
    AttentionKernel,
    AttentionNeed,
    BuildContext,
    HostBatch,
    LayerParameters,
    PagedKVCache,
)
from core.api.kernels.launch import ceil_div, multiprocessors

_TILE_QUERIES = 128
_NO_SPLIT, _LIBRARY_CHOOSES = 1, 0
_PLAIN_LAYER = LayerParameters()


class FlashAttention3(AttentionKernel[PagedKVCache]):
    """The kernel for prefill, decode and the verification of a chain. Only prefill is planned on the host."""

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._window = (need.window - 1, 0) if need.window else (-1, -1)
        # Split-KV allocates a float32 output for each split, and a step of this many tokens fills the GPU without it.
        self._tokens_that_fill = ceil_div(multiprocessors(context.device) * _TILE_QUERIES, need.heads)
        self._most_queries = self._most_pages = 0

    def plan(self, batch: HostBatch) -> None:
        if self.need.phase == "prefill":
            self._most_queries = int(np.diff(batch.query_starts).max(initial=0))
            self._most_pages = ceil_div(int(batch.lengths.max(initial=0)), self.need.page_size)

    def run(self, queries: Tensor, cache: PagedKVCache, batch: AttentionBatch, out: Tensor) -> None:
        self.run_with(queries, cache, batch, out, _PLAIN_LAYER)

    def run_with(
        self, queries: Tensor, cache: PagedKVCache, batch: AttentionBatch, out: Tensor, layer: LayerParameters
    ) -> None:
        if not (tokens := queries.shape[0]):
            return
        page_table, most_queries = batch.page_table, tokens // batch.rows.shape[0]
        if self.need.phase == "prefill":
            # The library takes the table's width for the longest sequence, and would split short prompts for nothing.
            page_table, most_queries = page_table[:, : self._most_pages], self._most_queries
        flash_attn.flash_attn_with_kvcache(
            q=queries,
            k_cache=cache.keys,
            v_cache=cache.values,
            page_table=page_table,
            cache_batch_idx=batch.rows.contiguous(),
            cache_seqlens=batch.lengths.contiguous(),
            cu_seqlens_q=batch.query_starts,
            max_seqlen_q=most_queries,
            softmax_scale=self.need.scale,
            causal=True,
            window_size=self._window,
            num_splits=_NO_SPLIT if tokens >= self._tokens_that_fill else _LIBRARY_CHOOSES,
            sinks=None if layer.sinks is None else layer.sinks.to(torch.bfloat16),
            out=out,
        )
