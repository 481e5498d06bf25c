"""The `paged` KV cache layout, for multi-head and grouped-query attention."""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from core.api import AttentionNeed, BuildContext, PagedKVCache, QKTransform, torch_dtype
from core.backends.storage.slots import fuses_write, move, store


class PagedCache(PagedKVCache):
    """Allocates and writes one layer's keys and values, each `[pages, page_size, kv_heads, head_dim]` (NHD)."""

    def __init__(self, need: AttentionNeed, context: BuildContext, pages: int) -> None:
        # Zero the cache: a kernel may multiply unwritten slots by a zero weight, and a NaN would survive that.
        shape = (2, pages, need.page_size, need.kv_heads, need.head_dim)
        self.keys, self.values = torch.zeros(shape, dtype=torch_dtype(need.kv_dtype), device=context.device)
        self._heads = need.heads
        self._write = write_eagerly
        if fuses_write(need, context):
            from core.backends.storage.fused_write import write_fused

            self._write = write_fused

    def write(self, qkv: Tensor, positions: Tensor, slots: Tensor, transform: QKTransform) -> Tensor:
        heads = qkv.view(len(qkv), -1, self.keys.shape[-1])
        self._write(heads, self.keys, self.values, positions, slots, transform)
        return heads[:, : self._heads]

    def transform_queries(self, queries: Tensor, positions: Tensor, transform: QKTransform) -> Tensor:
        heads = queries.view(len(queries), self._heads, self.keys.shape[-1])
        self._write(heads, self.keys, self.values, positions, None, transform)
        return heads

    def move(self, sources: Tensor, destinations: Tensor) -> None:
        for pool in (self.keys, self.values):
            move(pool, sources, destinations)


def write_eagerly(
    heads: Tensor, keys: Tensor, values: Tensor, positions: Tensor, slots: Tensor | None, transform: QKTransform
) -> None:
    """Apply QK norm and RoPE in place, and store the keys and values in `slots`, in plain PyTorch.

    `heads` is `[tokens, query + key + value heads, head_dim]`. If `slots` is None, it holds only queries.
    """
    kv_heads, dim = 0 if slots is None else keys.shape[2], keys.shape[3]
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if transform.norm_weights:
        for part, weight in zip((q, k), transform.norm_weights, strict=True):
            part.copy_(rms_norm(part.to(weight.dtype), [dim], weight, transform.norm_eps))
    if transform.norms_values:
        v.copy_(rms_norm(v, [dim], eps=transform.norm_eps))
    cos, sin = transform.cos_sin.index_select(0, positions)[:, None].chunk(2, dim=-1)
    rotated = heads[:, : heads.shape[1] - kv_heads]
    first, second = rotated.chunk(2, dim=-1)
    rotated.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))
    if slots is not None:
        store(keys, slots, k)
        store(values, slots, v)
