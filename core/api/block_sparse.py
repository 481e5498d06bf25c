"""The interfaces of block-sparse grouped-query attention (MiniMax Sparse Attention).

A sequence is divided into blocks of `index_block` positions. A token has one index key, and an index query for each KV
head. A block's score is the largest dot product of an index query with the block's index keys. The query heads of a KV
head attend, causally, to `index_topk / index_block` blocks: the token's own, and the earlier ones with the highest
scores. Among equal scores, the earlier block wins.

Blocks have nothing to do with pages. A token's index key is cached in the same slot as its keys and values.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Generic

from core.api.attention import AttentionBatch, Cache, GQACache, LayerParameters, PlannedKernel, QKTransform

if TYPE_CHECKING:
    from torch import Tensor


class BlockSparseCache(GQACache):
    """The KV cache interface for `variant="block_sparse"`: a GQA cache that also holds index keys.

    The inputs of both writes may have any stride between tokens.
    """

    @abstractmethod
    def write_index(self, index_qk: Tensor, positions: Tensor, slots: Tensor, transform: QKTransform) -> Tensor:
        """Apply QK norm and RoPE to the indexer's projections, and store the index keys in `slots`.

        `index_qk` is `[tokens, (kv_heads + 1) * index_dim]`, the index queries and then the index key, and may be
        overwritten. RoPE covers as many leading values as in `write`. Returns the transformed index queries,
        `[tokens, kv_heads, index_dim]`.
        """


class BlockSparseKernel(PlannedKernel, Generic[Cache]):
    """The kernel that a backend implements for block-sparse grouped-query attention (`variant="block_sparse"`)."""

    @abstractmethod
    def run(self, queries: Tensor, index_queries: Tensor, cache: Cache, batch: AttentionBatch, out: Tensor) -> None:
        """Select each query's blocks, compute one layer's attention over them, and write the result to `out`.

        `queries` and `out` are as in `AttentionKernel.run`. `index_queries` is `[tokens, kv_heads, index_dim]`, after
        its norm and RoPE, and may have any stride between tokens.
        """

    def run_with(
        self,
        queries: Tensor,
        index_queries: Tensor,
        cache: Cache,
        batch: AttentionBatch,
        out: Tensor,
        layer: LayerParameters,
    ) -> None:
        """Like `run`, with the layer's KV scales, which index keys lack. Implement this if you offer `kv_scaled`."""
        raise NotImplementedError(f"{type(self).__name__} has no run_with method, which KV scales require")
