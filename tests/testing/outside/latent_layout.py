"""A plugin that brings only a KV layout, for MLA."""

import torch
from torch.nn.functional import rms_norm

from core.api import KVLayout, LatentKVCache, dtype_bytes, hookimpl, torch_dtype


def rotated(x, angles):
    pairs = torch.view_as_complex(x.float().contiguous().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(*angles.chunk(2, dim=-1))).flatten(-2)


class Cache(LatentKVCache):
    def __init__(self, need, context, pages):
        shape = pages, need.page_size, need.latent_dim + need.rope_dim
        self.latents = torch.zeros(shape, dtype=torch_dtype(need.kv_dtype), device=context.device)
        self.slots, self.rope_dim = self.latents.flatten(0, 1), need.rope_dim

    def write(self, queries, latents, positions, slots, transform):
        angles, weight, rope_dim = transform.cos_sin[positions], transform.norm_weight.float(), self.rope_dim
        queries[..., -rope_dim:] = rotated(queries[..., -rope_dim:], angles[:, None])
        latent, key = latents[:, :-rope_dim].float(), rotated(latents[:, -rope_dim:], angles)
        latent = rms_norm(latent, weight.shape, weight, transform.norm_eps)
        self.slots[slots] = torch.cat([latent, key], dim=1).to(self.slots.dtype)

    def move(self, sources, destinations):
        self.slots[destinations] = self.slots[sources]


@hookimpl
def core_attention_backends():
    def size(need):
        return (need.latent_dim + need.rope_dim) * dtype_bytes(need.kv_dtype)

    return [KVLayout(name=__name__, variants={"mla"}, bytes_per_token=size, factory=f"{__name__}:Cache")]
