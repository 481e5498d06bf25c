"""Sparse MLA: an indexer scores every position that a query sees, and the query attends to the best `index_topk`.

A position's score is the sum over the indexer's heads of `weight * relu(query . key)`, after rotation. Only the order
of scores matters, so the models' constant factors are left out. Index keys are cached in the latents' own slots.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic

from core.api.attention import AttentionBatch, Cache, KVCache, LatentTransform, PlannedKernel

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class SparseTransform:
    """What MLA does, and a layer norm of the index key, which is then rotated as `IndexQueries` are."""

    latent: LatentTransform
    key_weight: Tensor
    key_bias: Tensor
    """Both are float32."""
    key_eps: float


@dataclass(frozen=True, slots=True)
class IndexQueries:
    queries: Tensor
    """Contiguous `[tokens, index_heads, index_dim]`, not yet rotated."""
    weights: Tensor
    """Contiguous `[tokens, index_heads]`, of either sign."""
    positions: Tensor
    cos_sin: Tensor
    """MLA's table, but it turns the *first* `rope_dim` values, and element `i` pairs with `i + rope_dim / 2`."""

    def __getitem__(self, tokens: slice) -> IndexQueries:
        return IndexQueries(self.queries[tokens], self.weights[tokens], self.positions[tokens], self.cos_sin)


class SparseMLACache(KVCache):
    """Its layout may scale what it rounds to e4m3."""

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
        """As `MLACache.write`; also transform and store `[tokens, index_dim]`, which may be strided by token."""


class SparseMLAKernel(PlannedKernel, Generic[Cache]):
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
        """As `MLAKernel.run`, over the positions that the indexer picks.

        `index` runs the indexer's projections. Call it at most once, and not at all if no sequence can be longer
        than `index_topk`: every position is then picked.
        """
