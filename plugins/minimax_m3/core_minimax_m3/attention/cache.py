"""The `KVCache` of the `indexed_paged` layout: keys, values and index keys, each in a tensor with a row per slot."""

from dataclasses import replace

import torch
from torch import Tensor

from core.api import (
    E4M3,
    GPUS_WITHOUT_FP8,
    AttentionNeed,
    BlockSparseCache,
    BuildContext,
    KVBuffer,
    QKTransform,
    torch_dtype,
)


class IndexedCache(BlockSparseCache):
    """One layer's cache. Index keys keep the activations' dtype, so an FP8 cache does not change a layer's picks."""

    def __init__(self, need: AttentionNeed, context: BuildContext, pages: int) -> None:
        slots, kv_dtype = pages * need.page_size, torch_dtype(need.kv_dtype)
        shape = 2, slots, need.kv_heads, need.head_dim
        self.keys, self.values = torch.zeros(shape, dtype=kv_dtype, device=context.device)
        self.index_keys = torch.zeros((slots, 1, need.index_dim), dtype=context.dtype, device=context.device)
        self._pages = pages
        self._write = write_eagerly
        tileable = need.head_dim.bit_count() == need.index_dim.bit_count() == 1
        if context.fused_ops and tileable and not (need.kv_dtype == E4M3 and need.device in GPUS_WITHOUT_FP8):
            from core_minimax_m3.attention.kernels.write import write_fused

            self._write = write_fused

    def write(self, qkv: Tensor, positions: Tensor, slots: Tensor, transform: QKTransform) -> Tensor:
        heads = qkv.unflatten(1, (-1, self.keys.shape[2]))
        return self._write(heads, positions, transform, slots, self.keys, self.values)

    def write_index(self, index_qk: Tensor, positions: Tensor, slots: Tensor, transform: QKTransform) -> Tensor:
        heads = index_qk.unflatten(1, (-1, self.index_keys.shape[2]))
        return self._write(heads, positions, transform, slots, self.index_keys, None)

    def transform_queries(self, queries: Tensor, positions: Tensor, transform: QKTransform) -> Tensor:
        return self._write(queries.unflatten(1, (-1, self.keys.shape[2])), positions, transform, None, None, None)

    def move(self, sources: Tensor, destinations: Tensor) -> None:
        for pool in (self.keys, self.values, self.index_keys):
            as_bytes = pool.view(torch.uint8)  # `index_copy_` does not take e4m3.
            as_bytes.index_copy_(0, destinations, as_bytes.index_select(0, sources))

    def buffers(self) -> list[KVBuffer]:
        pools = ("keys", self.keys, 2), ("values", self.values, 2), ("index_keys", self.index_keys, None)
        return [KVBuffer(name, pool.unflatten(0, (self._pages, -1)), head_axis) for name, pool, head_axis in pools]


def write_eagerly(
    heads: Tensor,
    positions: Tensor,
    transform: QKTransform,
    slots: Tensor | None,
    keys: Tensor | None,
    values: Tensor | None,
) -> Tensor:
    """Transform `[tokens, heads, dim]` in plain PyTorch, store what follows the queries, and return the queries.

    The query heads are followed by as many heads as each of the pools `keys` and `values` holds, if it is given.
    """
    if keys is None:
        return transform.apply(heads, positions, 0)[0]
    if values is not None:
        queries, new_keys, new_values = transform.apply(heads, positions, keys.shape[1])
        new_keys, new_values = transform.kv_scales.divide(new_keys, new_values)
        _store(values, slots, new_values)
    else:
        queries, new_keys = heads[:, : -keys.shape[1]], heads[:, -keys.shape[1] :]
        transform.apply(queries, positions, 0)
        # Without values, `apply` takes all heads for queries, so give it the keys' norm in that place.
        norms = transform.norm_weights
        replace(transform, norm_weights=norms and (norms[1], norms[0])).apply(new_keys, positions, 0)
    _store(keys, slots, new_keys)
    return queries


def _store(pool: Tensor, slots: Tensor | None, heads: Tensor) -> None:
    largest = torch.finfo(pool.dtype).max
    pool[slots] = (heads.clamp(-largest, largest) if pool.itemsize == 1 else heads).to(pool.dtype)
