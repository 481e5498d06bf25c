"""Attention layers for GQA and MLA, which write the KV cache and call each phase's backend."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from core.api import (
    AttentionKernel,
    GQACache,
    LatentTransform,
    MLACache,
    MLAKernel,
    Phase,
    QKTransform,
)
from core.layers.batch import Batch, Span


@dataclass(frozen=True, slots=True)
class Attention:
    """A GQA layer. It writes a step's keys and values once, then gives each phase's queries to that phase's kernel."""

    site: str
    """The site whose KV cache the layer reads: its own, or an earlier layer's if they share KV."""
    writes: bool
    """False if the layer shares an earlier layer's KV cache, and so has nothing to write."""
    transform: QKTransform
    kernels: Mapping[Phase | None, AttentionKernel[Any]]

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        batch = batch.holding(self.site)
        cache: GQACache = batch.caches[self.site]
        if self.writes:
            queries = cache.write(qkv, batch.positions, batch.slots, self.transform)
        else:
            queries = cache.transform_queries(qkv, batch.positions, self.transform)

        def attend(span: Span, out: Tensor, queries: Tensor) -> None:
            self.kernels[span.phase].run(queries, cache, span.sequences, out)

        return batch.attend(attend, queries.shape[1:], queries)


@dataclass(frozen=True, slots=True)
class LatentAttention:
    """An MLA layer. Its kernels get unabsorbed queries with `w_k` and `w_v`, and either absorb those or expand KV."""

    site: str
    transform: LatentTransform
    w_k: Tensor
    w_v: Tensor
    kernels: Mapping[Phase | None, MLAKernel[Any]]

    def __call__(self, queries: Tensor, latents: Tensor, batch: Batch) -> Tensor:
        cache: MLACache = batch.caches[self.site]
        cache.write(queries, latents, batch.positions, batch.slots, self.transform)

        def attend(span: Span, out: Tensor, queries: Tensor) -> None:
            self.kernels[span.phase].run(queries, cache, self.w_k, self.w_v, span.sequences, out)

        return batch.attend(attend, self.w_v.shape[:2], queries)
