"""The launchers of the Triton kernels for multi-head and grouped-query attention."""

import math
from typing import Any

import numpy as np
import torch
import triton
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
from core.api.kernels.launch import launches_early, multiprocessors
from core.backends.triton.attention import decode_kernels, gqa_kernels
from core.backends.triton.attention.cascade import Cascade
from core.backends.triton.attention.tiling import block, tile_pressure

_MOST_SPLITS = 32
_PROGRAMS_PER_MULTIPROCESSOR = 3
_MERGED_BY_A_WARP = 1024
_NO_PREFIX: tuple[Tensor | int | None, ...] = (None,) * 4
_PLAIN_LAYER = LayerParameters()


def make_kernel(need: AttentionNeed, context: BuildContext) -> AttentionKernel[PagedKVCache]:
    return Prefill(need, context) if need.phase == "prefill" else Decode(need, context)


def shape_of(need: AttentionNeed) -> dict[str, Any]:
    """Return the kernel arguments that all GQA kernels have in common."""
    return {
        "KV_HEADS": need.kv_heads,
        "GROUP": need.group_size,
        "DIM": need.head_dim,
        "PAGE_SIZE": need.page_size,
        "WINDOW": need.window,
        "BLOCK_DIM": block(need.head_dim),
    }


class Paged(AttentionKernel[PagedKVCache]):
    """The base of the GQA kernels, which implement `run_with`."""

    def run(self, queries: Tensor, cache: PagedKVCache, batch: AttentionBatch, out: Tensor) -> None:
        self.run_with(queries, cache, batch, out, _PLAIN_LAYER)

    def _of_layer(self, layer: LayerParameters) -> dict[str, Any]:
        """Return the kernel arguments that differ between layers."""
        return {
            "scale": self.need.scale * layer.kv_scales.keys * math.log2(math.e),
            "value_scale": layer.kv_scales.values if self.need.kv_scaled else None,
            "sinks_ptr": layer.sinks,
        }


class Prefill(Paged):
    """Triton GQA attention for the prefill phase."""

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        pressure = tile_pressure(need, context, need.head_dim, 128)
        self._block_queries = max(16, 128 // pressure)
        self._constants = shape_of(need) | {
            "BLOCK_QUERIES": self._block_queries,
            "BLOCK_KEYS": max(16, 64 // pressure),
            # With heads of 512, four warps would spill their share of the output from registers.
            "num_warps": 8 if pressure == 1 or need.head_dim > 256 else 4,
            "num_stages": 3,
        }
        self._most_queries = context.max_tokens

    def plan(self, batch: HostBatch) -> None:
        self._most_queries = int(np.diff(batch.query_starts).max(initial=0))

    def run_with(
        self, queries: Tensor, cache: PagedKVCache, batch: AttentionBatch, out: Tensor, layer: LayerParameters
    ) -> None:
        grid = self.need.heads, triton.cdiv(self._most_queries, self._block_queries), len(batch.rows)
        gqa_kernels.prefill[grid](
            queries,
            cache.keys,
            cache.values,
            out,
            batch.page_table,
            batch.rows,
            batch.lengths,
            batch.query_starts,
            batch.lookahead if self.need.bidirectional else None,
            queries.stride(0),
            batch.page_table.stride(0),
            **self._of_layer(layer),
            **self._constants,
        )


class Decode(Paged):
    """Triton GQA attention for the decode and verify phases. Small batches use split-KV to fill the GPU."""

    def __init__(self, need: AttentionNeed, context: BuildContext) -> None:
        super().__init__(need, context)
        self._pressure = tile_pressure(need, context, need.head_dim, 128)
        self._constants = shape_of(need) | {"BLOCK_KEYS": max(16, 64 // self._pressure), "num_warps": 4}
        self._programs = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(context.device)
        # Merging splits is a second launch, which takes longer than reading a second block of keys.
        self._most_splits = 1 if 0 < need.window <= 2 * self._constants["BLOCK_KEYS"] else _MOST_SPLITS
        self._most_pairs, self._cascade = max(16, 64 // self._pressure), None
        if need.allows_cascade:
            self._cascade = Cascade(need, context, self._constants["BLOCK_KEYS"], self._most_pairs)

    def plan(self, batch: HostBatch) -> None:
        """Look for a shared prefix. The kernels read all other metadata on the device."""
        if self._cascade and self._cascade.serves(len(batch.rows)):
            self._cascade.plan(batch)

    def run_with(
        self, queries: Tensor, cache: PagedKVCache, batch: AttentionBatch, out: Tensor, layer: LayerParameters
    ) -> None:
        (tokens, heads, dim), sequences = queries.shape, batch.rows.shape[0]
        if not tokens:
            return
        count = tokens // sequences
        pairs = min(block(count * self.need.group_size), self._most_pairs)
        blocks = self.need.kv_heads * triton.cdiv(count * self.need.group_size, pairs)
        splits = min(triton.next_power_of_2(triton.cdiv(self._programs, sequences * blocks)), self._most_splits)
        is_brief = self.need.phase == "decode" and sequences * blocks * _MOST_SPLITS <= self._programs
        of_layer, prefix = self._of_layer(layer), _NO_PREFIX
        if self._cascade and self._cascade.serves(sequences):
            prefix = self._cascade.run(queries, cache, batch, of_layer["scale"])
        parts, log_totals = out, None
        if splits > 1:
            parts = queries.new_empty((tokens, heads, splits, dim), dtype=torch.float32)
            log_totals = queries.new_empty((tokens, heads, splits), dtype=torch.float32)
        decode_kernels.few_queries[blocks, splits, sequences](
            queries,
            cache.keys,
            cache.values,
            parts,
            log_totals,
            batch.page_table,
            batch.rows,
            batch.lengths,
            queries.stride(0),
            batch.page_table.stride(0),
            None if self.need.phase == "decode" else count,
            batch.tree,
            0 if batch.tree is None else batch.tree.shape[2],
            *prefix,
            BLOCK_PAIRS=pairs,
            CAUSAL=self.need.mask != "block",
            BRIEF=is_brief,
            num_stages=2 if is_brief else 3,  # Less shared memory leaves room for the next GEMV to load its weights.
            **of_layer,
            **self._constants,
            launch_pdl=launches_early(),
        )
        if splits > 1:
            width = min(block(dim), _MERGED_BY_A_WARP // splits)
            decode_kernels.merge_splits[tokens * heads, triton.cdiv(dim, width)](
                parts,
                log_totals,
                out,
                SPLITS=splits,
                DIM=dim,
                BLOCK_DIM=width,
                num_warps=1,
                launch_pdl=launches_early(),
            )
