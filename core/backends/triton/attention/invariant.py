"""The launcher of the batch-invariant Triton kernels for multi-head and grouped-query attention."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.api import AttentionBatch, AttentionNeed, BuildContext, HostBatch, LayerParameters, PagedKVCache
from core.api.kernels.launch import ceil_div, launches_early, multiprocessors
from core.backends.triton.attention import invariant_kernels as kernels
from core.backends.triton.attention.gqa import Paged, shape_of
from core.backends.triton.attention.tiling import tile_pressure

_SEGMENT = 512
"""The keys in a segment. Shorter ones would split a decode further, but each drains the pipeline of a prefill."""
_PROGRAMS_PER_MULTIPROCESSOR = 2
_MOST_STORED_BYTES = 128 * 2**20
"""The limit on the segments' states that a split decode stores. It needs room for the longest possible sequences."""


class Invariant(Paged):
    """Triton GQA attention for every phase, which gives a query the same bits in any batch and any chunk."""

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        pressure = tile_pressure(need, context, need.head_dim, 128)
        self._pairs = max(16, 64 // pressure)
        # Page numbers take half the stages. Five keep two blocks of keys in flight, and an SM still fits two programs.
        self._stages = 5 if pressure == 1 else 3
        self._shape = shape_of(need)
        self._shared: dict[str, Any] = {"SEGMENT": _SEGMENT, "enable_fp_fusion": False, "launch_pdl": launches_early()}
        self._programs = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(context.device)
        self._most_queries = context.max_tokens

    def plan(self, batch: HostBatch) -> None:
        self._most_queries = int(np.diff(batch.query_starts).max(initial=0))

    def run_with(
        self, queries: Tensor, cache: PagedKVCache, batch: AttentionBatch, out: Tensor, layer: LayerParameters
    ) -> None:
        need, (tokens, heads, dim), sequences = self.need, queries.shape, batch.rows.shape[0]
        if not tokens:
            return
        count = self._most_queries if need.phase == "prefill" else tokens // sequences
        segments = self._most_segments(batch)
        splits = self._splits(sequences, segments)
        parts, summaries, of_layer = out, None, self._of_layer(layer)
        if splits > 1:
            parts = queries.new_empty((tokens, heads, segments, dim), dtype=torch.float32)
            summaries = queries.new_empty((tokens, heads, segments, 2), dtype=torch.float32)
        blocks = splits if splits > 1 else ceil_div(count * need.group_size, self._pairs)
        kernels.attend_segments[need.kv_heads, blocks, sequences](
            queries,
            cache.keys,
            cache.values,
            parts,
            summaries,
            batch.page_table,
            batch.rows,
            batch.lengths,
            batch.query_starts,
            queries.stride(0),
            batch.page_table.stride(0),
            segments,
            **of_layer,
            **self._shape,
            **self._shared,
            BLOCK_PAIRS=self._pairs,
            BLOCK_KEYS=self._pairs,
            num_warps=4,
            num_stages=self._stages,
        )
        if splits > 1:
            kernels.merge_segments[heads, sequences](
                parts,
                summaries,
                out,
                batch.lengths,
                segments,
                of_layer["value_scale"],
                layer.sinks,
                **{name: self._shape[name] for name in ("DIM", "WINDOW", "BLOCK_DIM")},
                **self._shared,
                num_warps=1,
            )

    def _most_segments(self, batch: AttentionBatch) -> int:
        """Return the most segments that one query can see. Under a CUDA graph, the host does not know the lengths."""
        whole = ceil_div(batch.page_table.shape[1] * self.need.page_size, _SEGMENT)
        return min(whole, ceil_div(self.need.window, _SEGMENT) + 1) if self.need.window else whole

    def _splits(self, sequences: int, segments: int) -> int:
        """Return among how many programs a decode divides each sequence's segments. It changes no bit of the result."""
        need = self.need
        stored = sequences * need.heads * segments * need.head_dim * 4
        if need.phase != "decode" or need.group_size > self._pairs or stored > _MOST_STORED_BYTES:
            return 1
        if 0 < need.window <= _SEGMENT:  # The second launch would cost more than it saves.
            return 1
        return min(ceil_div(self._programs, sequences * need.kv_heads), segments)
