"""The attention layer for sparse MLA, in which an indexer picks the tokens that each query attends to."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from core.api import IndexQueries, Phase, SparseMLACache, SparseMLAKernel, SparseTransform, picks_width
from core.layers.batch import Batch, Span
from core.layers.linear import Linear


@dataclass(frozen=True, slots=True)
class Indexer:
    """The projections that make a layer's index queries, and the weights of their heads."""

    queries: Linear
    weights: Linear
    transform: SparseTransform

    def __call__(self, x: Tensor, compressed: Tensor, positions: Tensor) -> IndexQueries:
        weights = self.weights(x)
        heads = self.queries(compressed).view(*weights.shape, len(self.transform.key_weight))
        return IndexQueries(heads, weights, positions, self.transform.latent.cos_sin)


@dataclass(frozen=True, slots=True)
class SparseAttention:
    """A sparse MLA layer. It writes latents and index keys once, and computes index queries only if a kernel asks."""

    site: str
    transform: SparseTransform
    w_k: Tensor
    w_v: Tensor
    indexer: Indexer | None
    """None in a layer that reuses an earlier layer's picks."""
    kernels: Mapping[Phase | None, SparseMLAKernel[Any]]

    def __call__(
        self, queries: Tensor, latents: Tensor, index_keys: Tensor, x: Tensor, compressed: Tensor, batch: Batch
    ) -> Tensor:
        """Write the KV cache and attend. The indexer's weights come from `x`, and its queries from `compressed`."""
        cache: SparseMLACache = batch.caches[self.site]
        cache.write(queries, latents, index_keys, batch.positions, batch.slots, self.transform)
        need, indexer = next(iter(self.kernels.values())).need, self.indexer
        shape, inputs = self.w_v.shape[:2], (queries, x, compressed, batch.positions)

        if indexer and not need.shares_picks:

            def attend(span: Span, out: Tensor, queries: Tensor, *index_inputs: Tensor) -> None:
                index = partial(indexer, *index_inputs)
                self.kernels[span.phase].run(queries, index, cache, self.w_k, self.w_v, span.sequences, out)

            return batch.attend(attend, shape, *inputs)

        def attend_sharing(span: Span, out: Tensor, queries: Tensor, *rest: Tensor) -> None:
            *index_inputs, picks = rest
            index, kernel = partial(indexer, *index_inputs) if indexer else None, self.kernels[span.phase]
            kernel.run_sharing(queries, index, cache, self.w_k, self.w_v, span.sequences, out, picks)

        # The picks are an activation like any other, so each span gets its own rows, and graphs keep their address.
        if "picks" not in batch.kept:
            batch.kept["picks"] = x.new_empty((len(x), picks_width(need.index_topk)), dtype=torch.int32)
        return batch.attend(attend_sharing, shape, *inputs, batch.kept["picks"])
