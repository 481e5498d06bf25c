"""Triton device functions that the kernels share: token addressing, cache reads, and the indexer's RoPE."""

import triton
import triton.language as tl


@triton.jit
def positions_up_to(token: tl.tensor, lengths_ptr: tl.tensor, each: tl.tensor) -> tl.tensor:
    """Return the number of positions up to and including `token`, when every sequence has `each` queries."""
    return tl.load(lengths_ptr + token // each) - each + 1 + token % each


@triton.jit
def widen(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert cached values to `dtype`. uint8 values are e4m3 bytes, on a GPU where Triton has no e4m3 type."""
    if values.dtype == tl.uint8:
        # Once its fields are shifted to where float16 has them, only the exponent bias is wrong.
        bits = ((values.to(tl.int16) << 8) >> 1) & (0x3F80 - 0x8000)
        wide = (bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0).to(dtype)
    else:
        wide = values.to(dtype)
    return wide


@triton.jit
def load_latents(
    latents_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    slots: tl.tensor,
    dtype: tl.constexpr,
    LATENT: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Load the KV latents at `slots` as `dtype`, dequantizing them if the cache has scales."""
    latents = widen(tl.load(latents_ptr + slots[:, None] * STRIDE + tl.arange(0, LATENT)[None, :]), dtype)
    if scales_ptr is not None:
        # Select the scales by column: reshaping into groups would cost a layout conversion before the dot.
        groups = tl.arange(0, LATENT)[None, :] // 128
        scales = tl.zeros(latents.shape, dtype)
        for group in tl.static_range(LATENT // 128):
            scale = tl.load(scales_ptr + slots * (STRIDE // 4) + group).to(dtype)
            scales = tl.where(groups == group, scale[:, None], scales)
        latents *= scales
    return latents


@triton.jit
def partners(DIM: tl.constexpr, ROPE: tl.constexpr) -> tl.tensor:
    """Return the element that NeoX-style RoPE pairs with each element. The hints keep its loads vectorized."""
    columns = tl.arange(0, DIM)
    others = tl.where(columns < ROPE, columns ^ (ROPE // 2), columns)
    return tl.max_contiguous(tl.multiple_of(others, ROPE // 2), ROPE // 2)


@triton.jit
def rotate_index(
    x: tl.tensor,
    partner: tl.tensor,
    angles_ptr: tl.tensor,
    columns: tl.tensor,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Apply the indexer's RoPE to the first `ROPE` elements. `partner` has the value that each is paired with."""
    if INTERLEAVED:
        pairs, leads = columns % ROPE // 2, columns % 2 == 0
    else:
        pairs, leads = columns % (ROPE // 2), columns < ROPE // 2
    cos, sin = tl.load(angles_ptr + pairs), tl.load(angles_ptr + ROPE // 2 + pairs)
    return tl.where(columns < ROPE, x * cos + partner * tl.where(leads, -sin, sin), x)
