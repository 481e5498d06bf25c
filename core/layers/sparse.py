"""The attention layer for sparse MLA, in which an indexer picks the tokens that each query attends to."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from core.api import IndexQueries, Phase, SparseMLACache, SparseMLAKernel, SparseTransform
from core.layers.batch import Batch, Span
from core.layers.linear import Linear


@dataclass(frozen=True, slots=True)
class SparseAttention:
    """A sparse MLA layer. It writes latents and index keys once, and computes index queries only if a kernel asks."""

    site: str
    transform: SparseTransform
    w_k: Tensor
    w_v: Tensor
    index_queries: Linear
    index_weights: Linear
    kernels: Mapping[Phase | None, SparseMLAKernel[Any]]

    def __call__(
        self, queries: Tensor, latents: Tensor, index_keys: Tensor, x: Tensor, compressed: Tensor, batch: Batch
    ) -> Tensor:
        """Write the KV cache and attend. The indexer's weights come from `x`, and its queries from `compressed`."""
        cache: SparseMLACache = batch.caches[self.site]
        cache.write(queries, latents, index_keys, batch.positions, batch.slots, self.transform)

        def attend(span: Span, out: Tensor, queries: Tensor, *index_inputs: Tensor) -> None:
            index = partial(self._index, *index_inputs)
            self.kernels[span.phase].run(queries, index, cache, self.w_k, self.w_v, span.sequences, out)

        return batch.attend(attend, self.w_v.shape[:2], queries, x, compressed, batch.positions)

    def _index(self, x: Tensor, compressed: Tensor, positions: Tensor) -> IndexQueries:
        weights = self.index_weights(x)
        heads = self.index_queries(compressed).view(*weights.shape, len(self.transform.key_weight))
        return IndexQueries(heads, weights, positions, self.transform.latent.cos_sin)
