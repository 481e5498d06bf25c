"""The base class of this plugin's kernels, which serves layers with and without KV scales in one method."""

from torch import Tensor

from core.api import AttentionBatch, BlockSparseKernel, LayerParameters
from core_minimax_m3.attention.cache import IndexedCache


class Kernel(BlockSparseKernel[IndexedCache]):
    """A block-sparse kernel whose `run` is `run_with` at scales of 1."""

    def run(
        self, queries: Tensor, index_queries: Tensor, cache: IndexedCache, batch: AttentionBatch, out: Tensor
    ) -> None:
        self.run_with(queries, index_queries, cache, batch, out, LayerParameters())
