"""The interfaces of sparse MLA (DeepSeek Sparse Attention).

An indexer scores every position that a query can see, and the query attends to the `index_topk` highest. A position's
score is the sum over the indexer's heads of `weight * relu(query . key)`, after RoPE. Only the order of the scores
matters, so the models' constant factors are omitted. A token's index key is cached in the same slot as its KV latent.

The selected positions are a query's *picks*. In a model that shares them, such as GLM-5.2, most layers have no indexer
and no index keys, and attend to the picks of the nearest earlier layer that has one.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic

from core.api.attention import AttentionBatch, Cache, KVCache, LatentTransform, PlannedKernel

if TYPE_CHECKING:
    from torch import Tensor


def picks_width(index_topk: int) -> int:
    """Return how many int32 values each token has in the `picks` of `SparseMLAKernel.run_sharing`.

    That is room for `index_topk` indices and their count, rounded up so that every row is aligned to 256 bytes.
    """
    return (index_topk // 64 + 1) * 64


@dataclass(frozen=True, slots=True)
class SparseTransform:
    """The transform that sparse MLA applies before caching: MLA's own, plus LayerNorm and RoPE on the index key.

    The index key is rotated in the same way as the index queries: see `IndexQueries.cos_sin`.
    """

    latent: LatentTransform
    """The transform of the KV latent and the attention queries, as in dense MLA."""
    key_weight: Tensor
    """The weight of the index key's LayerNorm, in float32."""
    key_bias: Tensor
    """The bias of the index key's LayerNorm, in float32."""
    key_eps: float
    """The epsilon of the index key's LayerNorm."""


@dataclass(frozen=True, slots=True)
class IndexQueries:
    """The indexer's inputs for a batch of tokens. Slicing it selects a range of tokens."""

    queries: Tensor
    """The indexer's queries before RoPE, a contiguous `[tokens, index_heads, index_dim]`."""
    weights: Tensor
    """The weight of each indexer head in a score, a contiguous `[tokens, index_heads]`. Weights may be negative."""
    positions: Tensor
    """The position of each token in its sequence."""
    cos_sin: Tensor
    """The RoPE table, which is the same as `LatentTransform.cos_sin` but is applied differently.

    The indexer rotates the *first* `rope_dim` values of a head, paired as `AttentionNeed.index_rope` says.
    """

    def __getitem__(self, tokens: slice) -> IndexQueries:
        return IndexQueries(self.queries[tokens], self.weights[tokens], self.positions[tokens], self.cos_sin)


class SparseMLACache(KVCache):
    """The KV cache interface for sparse MLA (`variant="sparse_mla"`), which stores KV latents and index keys.

    Unlike other caches, it may store scales with the values that it quantizes to e4m3.
    """

    @abstractmethod
    def write(
        self,
        queries: Tensor,
        latents: Tensor,
        index_keys: Tensor,
        positions: Tensor,
        slots: Tensor,
        transform: SparseTransform,
    ) -> None:
        """Transform and store `latents` and `index_keys` in `slots`, and apply RoPE to `queries` in place.

        `queries` and `latents` are as in `MLACache.write`. `index_keys` is `[tokens, index_dim]`, and may have any
        stride between tokens. In a layer that reuses picks, `index_dim` is 0, and so is the size of the key's norm.
        """


class SparseMLAKernel(PlannedKernel, Generic[Cache]):
    """The kernel that a backend implements for sparse MLA (`variant="sparse_mla"`), including the indexer's top-k."""

    @abstractmethod
    def run(
        self,
        queries: Tensor,
        index: Callable[[], IndexQueries],
        cache: Cache,
        w_k: Tensor,
        w_v: Tensor,
        batch: AttentionBatch,
        out: Tensor,
    ) -> None:
        """Compute one layer's MLA over the positions that the indexer selects, and write the result to `out`.

        Calling `index` runs the indexer's projections. Call it at most once, and not at all if no sequence can be
        longer than `index_topk`, because every position is then selected. The tensors are as in `MLAKernel.run`.
        """

    def run_sharing(
        self,
        queries: Tensor,
        index: Callable[[], IndexQueries] | None,
        cache: Cache,
        w_k: Tensor,
        w_v: Tensor,
        batch: AttentionBatch,
        out: Tensor,
        picks: Tensor,
    ) -> None:
        """Like `run`, for a need with `shares_picks`. Core then calls this for every layer, and never `run`.

        `picks` is a contiguous int32 `[tokens, picks_width(index_topk)]`, which the kernel may fill in any format. A
        layer with an indexer records its selection there. A layer without one has None for `index`, and gets the
        tensor as the nearest earlier layer with an indexer left it, under the same `plan` and for the same `batch`.
        """
        raise NotImplementedError(f"{type(self).__name__} offers shares_picks, but does not implement run_sharing")
