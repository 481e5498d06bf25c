"""The `KVCache` of the `sparse_latent` layout."""

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm

from core.api import (
    E4M3,
    GPUS_WITHOUT_FP8,
    AttentionNeed,
    BuildContext,
    IndexRope,
    KVBuffer,
    SparseMLACache,
    SparseTransform,
)
from core_attn_nsa.pools import Pools
from core_attn_nsa.rope import rotate_index, rotate_neighbours


class SparseCache(SparseMLACache):
    """One layer's sparse MLA cache: KV latents, rotary keys and index keys. Kernels read its `pools`."""

    def __init__(self, need: AttentionNeed, context: BuildContext, pages: int) -> None:
        self.pools = Pools.allocate(need, context, pages)
        self._write, self._index_rope = write_eagerly, need.index_rope
        tileable = all(size.bit_count() <= 1 for size in (need.latent_dim, need.rope_dim, need.index_dim))
        if context.fused_ops and tileable and not (need.kv_dtype == E4M3 and need.device in GPUS_WITHOUT_FP8):
            from core_attn_nsa.kernels.write import write_fused

            self._write = write_fused

    def write(
        self,
        queries: Tensor,
        latents: Tensor,
        index_keys: Tensor,
        positions: Tensor,
        slots: Tensor,
        transform: SparseTransform,
    ) -> None:
        self._write(self.pools, queries, latents, index_keys, positions, slots, transform, self._index_rope)

    def move(self, sources: Tensor, destinations: Tensor) -> None:
        keys = self.pools.index_keys
        for pool in (self.pools.rows.flatten(0, 1), keys.values, keys.scales):
            if pool is not None and pool.numel():
                as_bytes = pool.view(torch.uint8)
                as_bytes.index_copy_(0, destinations, as_bytes.index_select(0, sources))

    def buffers(self) -> list[KVBuffer]:
        rows, keys = self.pools.rows, self.pools.index_keys
        by_slot = {"index_keys": keys.values, "index_scales": keys.scales}
        paged = [
            KVBuffer(name, each.unflatten(0, rows.shape[:2])) for name, each in by_slot.items() if each is not None
        ]
        return [KVBuffer("rows", rows), *paged]


def write_eagerly(
    pools: Pools,
    queries: Tensor,
    latents: Tensor,
    index_keys: Tensor,
    positions: Tensor,
    slots: Tensor,
    transform: SparseTransform,
    index_rope: IndexRope,
) -> None:
    """Implement `SparseMLACache.write` in plain PyTorch. `kernels/write.py` has the fused Triton version."""
    angles, weight = transform.latent.cos_sin.index_select(0, positions), transform.latent.norm_weight.float()
    rope_dim = angles.shape[1]
    queries[..., -rope_dim:] = rotate_neighbours(queries[..., -rope_dim:], angles[:, None])
    normed = rms_norm(latents[:, :-rope_dim].float(), weight.shape, weight, transform.latent.norm_eps)
    pools.latents.write(slots, normed)
    pools.rotary.write(slots, rotate_neighbours(latents[:, -rope_dim:], angles))
    if width := index_keys.shape[1]:
        keys = layer_norm(index_keys.float(), [width], transform.key_weight, transform.key_bias, transform.key_eps)
        pools.index_keys.write(slots, rotate_index(keys, angles, index_rope))
