"""Declares the built-in KV cache layouts.

| Layout | Attention | Tensors that kernels see | Allocation and writes |
|---|---|---|---|
| `paged` | MHA and GQA | `core.api.PagedKVCache` | `paged.py` |
| `latent` | MLA | `core.api.LatentKVCache` | `latent.py` |

`fused_write.py` has the Triton version of both writes. To add a layout, implement a `core.api.KVCache`, return a
`KVLayout` for it from a `core_attention_backends` hook, and name it as the `kv_layout` of an attention backend's offer.
The `attn_nsa` plugin does so for sparse MLA.
"""

from typing import Any

from core.api import ANY, LATENT, PAGED, KVLayout, Offer, dtype_bytes, hookimpl


@hookimpl
def core_attention_backends() -> list[KVLayout]:
    either: dict[str, Any] = {"kv_scaled": ANY, "batch_invariant": ANY}
    return [
        KVLayout(
            name=PAGED,
            variants={"gqa"},
            bytes_per_token=lambda need: 2 * need.kv_heads * need.head_dim * dtype_bytes(need.kv_dtype),
            factory=f"{__package__}.paged:PagedCache",
            has_buffers=True,
            offers=[Offer(rope="partial", rotary_dim=ANY, **either), Offer(rope={"full", "none"}, **either)],
        ),
        KVLayout(
            name=LATENT,
            variants={"mla"},
            bytes_per_token=lambda need: (need.latent_dim + need.rope_dim) * dtype_bytes(need.kv_dtype),
            factory=f"{__package__}.latent:LatentCache",
            has_buffers=True,
            offers=[Offer(batch_invariant=ANY)],
        ),
    ]
