"""The attention layer for block-sparse GQA, in which an indexer picks the blocks that each KV head attends to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from core.api import BlockSparseCache, BlockSparseKernel, LayerParameters, Phase, QKTransform
from core.layers.batch import Batch, Span


@dataclass(frozen=True, slots=True)
class BlockSparseAttention:
    """A block-sparse GQA layer. It writes keys, values and index keys once, then calls each phase's kernel."""

    site: str
    transform: QKTransform
    index_transform: QKTransform
    kernels: Mapping[Phase | None, BlockSparseKernel[Any]]
    parameters: LayerParameters | None
    """The KV scales, if the cache is scaled."""

    def __call__(self, qkv: Tensor, index_qk: Tensor, batch: Batch) -> Tensor:
        cache: BlockSparseCache = batch.caches[self.site]
        queries = cache.write(qkv, batch.positions, batch.slots, self.transform)
        index_queries = cache.write_index(index_qk, batch.positions, batch.slots, self.index_transform)

        def attend(span: Span, out: Tensor, queries: Tensor, index_queries: Tensor) -> None:
            kernel, arguments = self.kernels[span.phase], (queries, index_queries, cache, span.sequences, out)
            if self.parameters:
                kernel.run_with(*arguments, self.parameters)
            else:
                kernel.run(*arguments)

        return batch.attend(attend, queries.shape[1:], queries, index_queries)
