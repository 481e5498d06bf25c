"""The `latent` KV cache layout, for MLA."""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from core.api import AttentionNeed, BuildContext, KVBuffer, LatentKVCache, LatentTransform, torch_dtype
from core.api.kernels.invariance import token_by_token
from core.backends.storage.slots import fuses_write, move, store


class LatentCache(LatentKVCache):
    """Allocates and writes one layer's MLA cache, `[pages, page_size, latent_dim + rope_dim]`."""

    def __init__(self, need: AttentionNeed, context: BuildContext, pages: int) -> None:
        shape = (pages, need.page_size, need.latent_dim + need.rope_dim)
        self.latents = torch.zeros(shape, dtype=torch_dtype(need.kv_dtype), device=context.device)
        self._write = write_eagerly
        if fuses_write(need, context):
            from core.backends.storage.fused_write import write_latent_fused

            self._write = write_latent_fused
        elif need.batch_invariant:
            self._write = token_by_token(write_eagerly, 0, 1, 3, 4)

    def write(
        self, queries: Tensor, latents: Tensor, positions: Tensor, slots: Tensor, transform: LatentTransform
    ) -> None:
        self._write(queries, latents, self.latents, positions, slots, transform)

    def move(self, sources: Tensor, destinations: Tensor) -> None:
        move(self.latents, sources, destinations)

    def buffers(self) -> list[KVBuffer]:
        return [KVBuffer("latents", self.latents)]


def write_eagerly(
    queries: Tensor, latents: Tensor, cache: Tensor, positions: Tensor, slots: Tensor, transform: LatentTransform
) -> None:
    """Apply RoPE to the queries in place, and cache the normalized latents and rotated keys, in plain PyTorch."""
    rope_dim, weight = transform.cos_sin.shape[1], transform.norm_weight
    cos, sin = transform.cos_sin.index_select(0, positions)[:, None].chunk(2, dim=-1)

    def rotated(x: Tensor) -> Tensor:
        even, odd = x[..., -rope_dim::2], x[..., 1 - rope_dim :: 2]
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)

    queries[..., -rope_dim:] = rotated(queries)
    normed = rms_norm(latents[:, :-rope_dim], weight.shape, weight, transform.norm_eps)
    store(cache, slots, torch.cat([normed, rotated(latents[:, None])[:, 0]], dim=-1))
