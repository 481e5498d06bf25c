"""The shell of sparse MLA."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from core.api import IndexQueries, Phase, SparseMLACache, SparseMLAKernel, SparseTransform
from core.layers.batch import Batch
from core.layers.shells import Linear


@dataclass(frozen=True, slots=True)
class SparseAttention:
    """Writes latents and index keys once. The index queries are made only for the backends that ask for them."""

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
        """The index weights are projected from `x`, and the index queries from `compressed`."""

        def index(tokens: slice) -> IndexQueries:
            weights = self.index_weights(x[tokens])
            heads = self.index_queries(compressed[tokens]).view(*weights.shape, index_keys.shape[1])
            return IndexQueries(heads, weights, batch.positions[tokens], self.transform.latent.cos_sin)

        cache: SparseMLACache = batch.caches[self.site]
        cache.write(queries, latents, index_keys, batch.positions, batch.slots, self.transform)
        out = queries.new_empty((len(queries), *self.w_v.shape[:2]))
        for span in batch.spans:
            kernel, own = self.kernels[span.phase], span.tokens
            kernel.run(queries[own], partial(index, own), cache, self.w_k, self.w_v, span.sequences, out[own])
        return out.flatten(1)
