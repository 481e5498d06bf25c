"""A plugin with a KV layout that keeps keys and values in one tensor, and the attention backend that reads it."""

import torch
from torch.nn.functional import rms_norm

from core.api import (
    ANY,
    AttentionBackend,
    AttentionKernel,
    GQACache,
    KVLayout,
    Offer,
    dtype_bytes,
    hookimpl,
    torch_dtype,
)


def rotated(x, positions, transform):
    (cos, sin), (first, second) = transform.cos_sin[positions][:, None].chunk(2, dim=-1), x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def normed(x, transform, which):
    weights = transform.norm_weights
    return rms_norm(x.float(), x.shape[-1:], weights[which].float(), transform.norm_eps).to(x.dtype) if weights else x


class Cache(GQACache):
    def __init__(self, need, context, pages):
        shape = pages * need.page_size, 2, need.kv_heads, need.head_dim
        self.need, self.pool = need, torch.zeros(shape, dtype=torch_dtype(need.kv_dtype), device=context.device)

    def write(self, qkv, positions, slots, transform):
        need = self.need
        q, k, v = qkv.unflatten(1, (-1, need.head_dim)).split([need.heads, need.kv_heads, need.kv_heads], dim=1)
        k = rotated(normed(k, transform, 1), positions, transform)
        if transform.norms_values:
            v = rms_norm(v, v.shape[-1:], eps=transform.norm_eps)
        self.pool[slots] = torch.stack([k, v], dim=1).to(self.pool.dtype)
        return rotated(normed(q, transform, 0), positions, transform)

    def transform_queries(self, queries, positions, transform):
        heads = normed(queries.unflatten(1, (self.need.heads, -1)), transform, 0)
        return rotated(heads, positions, transform)

    def move(self, sources, destinations):
        self.pool[destinations] = self.pool[sources]


class Decode(AttentionKernel):
    def plan(self, batch):
        pass

    def run(self, queries, cache, batch, out):
        need = self.need
        for index, (row, length) in enumerate(zip(batch.rows.tolist(), batch.lengths.tolist(), strict=True)):
            positions = torch.arange(length, device=out.device)
            slots = batch.page_table[row, positions // need.page_size] * need.page_size + positions % need.page_size
            keys, values = cache.pool[slots].repeat_interleave(need.group_size, dim=2).unbind(1)
            probabilities = (torch.einsum("hd,khd->hk", queries[index], keys) * need.scale).softmax(dim=1)
            out[index] = torch.einsum("hk,khd->hd", probabilities, values)


@hookimpl
def core_attention_backends():
    sizes = {"kv_heads": 1, "group_size": 2, "head_dim": 16, "page_size": 16}
    types = {"device": ANY, "dtype": "float32", "kv_dtype": "float32"}
    offer = Offer(**sizes, **types, phase="decode", kv_layout=__name__)
    backend = AttentionBackend(name=__name__, priority=-1, offers=[offer], factory=f"{__name__}:Decode")
    layout = KVLayout(
        name=__name__,
        variants={"gqa"},
        bytes_per_token=lambda need: 2 * need.kv_heads * need.head_dim * dtype_bytes(need.kv_dtype),
        factory=f"{__name__}:Cache",
    )
    return [backend, layout]
