"""The `KVCache` of the `sparse_latent` layout."""

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm

from core.api import E4M3, GPUS_WITHOUT_FP8, AttentionNeed, BuildContext, SparseMLACache, SparseTransform
from core_attn_nsa.pools import Pools
from core_attn_nsa.rope import rotate_halves, rotate_neighbours


class SparseCache(SparseMLACache):
    """One layer's sparse MLA cache: KV latents, rotary keys and index keys. Kernels read its `pools`."""

    def __init__(self, need: AttentionNeed, context: BuildContext, pages: int) -> None:
        self.pools = Pools.allocate(need, context, pages)
        self._write = write_eagerly
        tileable = all(size.bit_count() == 1 for size in (need.latent_dim, need.rope_dim, need.index_dim))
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
        self._write(self.pools, queries, latents, index_keys, positions, slots, transform)

    def move(self, sources: Tensor, destinations: Tensor) -> None:
        keys = self.pools.index_keys
        for pool in (self.pools.rows.flatten(0, 1), keys.values.view(torch.uint8), keys.scales):
            if pool is not None:
                pool.index_copy_(0, destinations, pool.index_select(0, sources))


def write_eagerly(
    pools: Pools,
    queries: Tensor,
    latents: Tensor,
    index_keys: Tensor,
    positions: Tensor,
    slots: Tensor,
    transform: SparseTransform,
) -> None:
    """Implement `SparseMLACache.write` in plain PyTorch. `kernels/write.py` has the fused Triton version."""
    angles, weight = transform.latent.cos_sin.index_select(0, positions), transform.latent.norm_weight.float()
    rope_dim = angles.shape[1]
    queries[..., -rope_dim:] = rotate_neighbours(queries[..., -rope_dim:], angles[:, None])
    normed = rms_norm(latents[:, :-rope_dim].float(), weight.shape, weight, transform.latent.norm_eps)
    pools.latents.write(slots, normed)
    pools.rotary.write(slots, rotate_neighbours(latents[:, -rope_dim:], angles))
    keys = index_keys.float()
    keys = layer_norm(keys, keys.shape[1:], transform.key_weight, transform.key_bias, transform.key_eps)
    pools.index_keys.write(slots, rotate_halves(keys, angles))
