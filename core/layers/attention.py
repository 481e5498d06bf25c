"""Attention layers for GQA and MLA, which write the KV cache and call each phase's backend."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from core.api import (
    AttentionKernel,
    AttentionNeed,
    GQACache,
    LatentTransform,
    LayerParameters,
    MLACache,
    MLAKernel,
    Phase,
    QKTransform,
)
from core.api.kernels.invariance import token_by_token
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
    parameters: LayerParameters | None = None

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        batch = batch.holding(self.site)
        cache: GQACache = batch.caches[self.site]
        positions, transform = batch.rotation(self.transform)
        if self.writes:
            queries = cache.write(qkv, positions, batch.slots, transform)
        else:
            queries = cache.transform_queries(qkv, positions, transform)
        return _attend(self.kernels, self.parameters, queries, cache, batch)


@dataclass(frozen=True, slots=True)
class PlainAttention:
    """A GQA layer that takes separate queries, keys and values, and applies no norm or RoPE to them."""

    site: str
    writes: bool
    need: AttentionNeed
    dtype: torch.dtype
    kernels: Mapping[Phase | None, AttentionKernel[Any]]
    parameters: LayerParameters | None = None

    def __call__(self, queries: Tensor, keys: Tensor | None, values: Tensor | None, batch: Batch) -> Tensor:
        batch = batch.holding(self.site)
        cache: GQACache = batch.caches[self.site]
        queries = self._as_heads(queries, self.need.heads)
        # Kernels take any stride between tokens, but none between heads, and libraries load 16 bytes at a time.
        is_aligned = all(each * queries.itemsize % 16 == 0 for each in (queries.stride(0), queries.storage_offset()))
        if queries.stride(1) != self.need.head_dim or not is_aligned:
            queries = queries.clone(memory_format=torch.contiguous_format)
        if self.writes:
            if keys is None or values is None:
                raise ValueError(f"{self.site} has a KV cache of its own, so it needs keys and values")
            kv_heads = self.need.kv_heads
            stored = self._as_heads(keys, kv_heads), self._as_heads(values, kv_heads)
            cache.store(*self.parameters.kv_scales.divide(*stored) if self.parameters else stored, batch.slots)
        return _attend(self.kernels, self.parameters, queries, cache, batch)

    def _as_heads(self, x: Tensor, heads: int) -> Tensor:
        """Return `x` as `[tokens, heads, head_dim]` in the activations' dtype, with each head contiguous."""
        shape = heads, self.need.head_dim
        if x.shape[1:] not in (shape, (heads * self.need.head_dim,)):
            raise ValueError(f"{self.site} takes {heads} heads of {shape[1]} for each token, not {list(x.shape[1:])}")
        x = (x if x.dim() == 3 else x.unflatten(1, shape)).to(self.dtype)
        return x if x.stride(2) == 1 else x.contiguous()


@dataclass(frozen=True, slots=True)
class UnfusedAttention:
    """A GQA layer for a KV layout whose `write` lacks the model's RoPE. It transforms in PyTorch, and then stores."""

    transform: QKTransform
    plain: PlainAttention

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        need = self.plain.need
        heads, kv_heads = qkv.unflatten(1, (-1, need.head_dim)), need.kv_heads if self.plain.writes else 0
        positions, transform = batch.rotation(self.transform)
        apply = token_by_token(transform.apply, 0, 1) if need.batch_invariant else transform.apply
        return self.plain(*apply(heads, positions, kv_heads), batch)


@dataclass(frozen=True, slots=True)
class KVWriter:
    """Adds keys and values to a GQA layer's cache without attending, as a block draft does with its context."""

    site: str
    need: AttentionNeed
    transform: QKTransform

    def __call__(self, kv: Tensor, batch: Batch) -> None:
        need, batch = self.need, batch.holding(self.site)
        cache: GQACache = batch.caches[self.site]
        positions, transform = batch.rotation(self.transform)
        if need.rope == "none":  # The layout's `write` lacks the model's RoPE.
            _, keys, values = transform.apply(kv.unflatten(1, (-1, need.head_dim)), positions, need.kv_heads)
            cache.store(*transform.kv_scales.divide(keys, values), batch.slots)
        else:
            cache.write_kv(kv, positions, batch.slots, transform, need.heads * need.head_dim)


def _attend(
    kernels: Mapping[Phase | None, AttentionKernel[Any]],
    parameters: LayerParameters | None,
    queries: Tensor,
    cache: GQACache,
    batch: Batch,
) -> Tensor:
    """Give each phase's queries to that phase's GQA kernel, and return the outputs as `[tokens, features]`."""

    def attend(span: Span, out: Tensor, queries: Tensor) -> None:
        if parameters is None:
            kernels[span.phase].run(queries, cache, span.sequences, out)
        else:
            kernels[span.phase].run_with(queries, cache, span.sequences, out, parameters)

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
