"""The `paged` KV cache layout, for multi-head and grouped-query attention."""

import torch
from torch import Tensor

from core.api import AttentionNeed, BuildContext, KVBuffer, PagedKVCache, QKTransform, torch_dtype
from core.api.kernels.invariance import token_by_token
from core.backends.storage.slots import fuses_write, move, store


class PagedCache(PagedKVCache):
    """Allocates and writes one layer's keys and values, each `[pages, page_size, kv_heads, head_dim]` (NHD)."""

    def __init__(self, need: AttentionNeed, context: BuildContext, pages: int) -> None:
        # Zero the cache: a kernel may multiply unwritten slots by a zero weight, and a NaN would survive that.
        shape = (2, pages, need.page_size, need.kv_heads, need.head_dim)
        self.keys, self.values = torch.zeros(shape, dtype=torch_dtype(need.kv_dtype), device=context.device)
        self._heads = need.heads
        self._write, self._store = write_eagerly, store_eagerly
        if fuses_write(need, context):
            from core.backends.storage.fused_write import store_fused, write_fused

            self._write, self._store = write_fused, store_fused
        elif need.batch_invariant:
            self._write = token_by_token(write_eagerly, 0, 3, 4)

    def write(self, qkv: Tensor, positions: Tensor, slots: Tensor, transform: QKTransform) -> Tensor:
        heads: Tensor = qkv.unflatten(1, (-1, self.keys.shape[-1]))
        self._write(heads, self.keys, self.values, positions, slots, transform)
        return heads[:, : self._heads]

    def write_kv(self, kv: Tensor, positions: Tensor, slots: Tensor, transform: QKTransform, q_width: int) -> None:
        self.write(kv, positions, slots, transform)  # It takes any number of query heads.

    def transform_queries(self, queries: Tensor, positions: Tensor, transform: QKTransform) -> Tensor:
        heads: Tensor = queries.unflatten(1, (-1, self.keys.shape[-1]))  # A draft may have fewer than the target.
        self._write(heads, self.keys, self.values, positions, None, transform)
        return heads

    def store(self, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        self._store(keys, values, self.keys, self.values, slots)

    def move(self, sources: Tensor, destinations: Tensor) -> None:
        for pool in (self.keys, self.values):
            move(pool, sources, destinations)

    def buffers(self) -> list[KVBuffer]:
        return [KVBuffer("keys", self.keys, head_axis=2), KVBuffer("values", self.values, head_axis=2)]


def write_eagerly(
    heads: Tensor, keys: Tensor, values: Tensor, positions: Tensor, slots: Tensor | None, transform: QKTransform
) -> None:
    """Apply QK norm and RoPE in place, and store the keys and values in `slots`, in plain PyTorch.

    `heads` is `[tokens, query + key + value heads, head_dim]`. If `slots` is None, it holds only queries.
    """
    _, k, v = transform.apply(heads, positions, 0 if slots is None else keys.shape[2])
    if slots is not None:
        store_eagerly(*transform.kv_scales.divide(k, v), keys, values, slots)


def store_eagerly(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    """Store a step's keys `k` and values `v` in `slots` of the cache's `keys` and `values`, in plain PyTorch."""
    store(keys, slots, k)
    store(values, slots, v)
