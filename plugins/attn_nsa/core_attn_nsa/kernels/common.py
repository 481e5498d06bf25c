"""What the kernels share: where a token is, reading the cache, and the indexer's rope."""

import triton
import triton.language as tl

# Finite, so that a softmax that has seen no key yet gives exp2(0) and not NaN.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def positions_up_to(token: tl.tensor, lengths_ptr: tl.tensor, each: tl.tensor) -> tl.tensor:
    """How many there are up to the token's own, in a batch where every sequence has `each` queries."""
    return tl.load(lengths_ptr + token // each) - each + 1 + token % each


@triton.jit
def slots_of(positions: tl.tensor, pages_ptr: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(pages_ptr + positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE


@triton.jit
def widen(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Bytes are e4m3 codes, on a GPU for which Triton lacks the type."""
    if values.dtype == tl.uint8:
        # With its fields where float16 has them, a code is right but for the exponent's bias.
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
    latents = widen(tl.load(latents_ptr + slots[:, None] * STRIDE + tl.arange(0, LATENT)[None, :]), dtype)
    if scales_ptr is not None:
        # Chosen by column: after a reshape into groups, the product would cost a change of layout.
        groups = tl.arange(0, LATENT)[None, :] // 128
        scales = tl.zeros(latents.shape, dtype)
        for group in tl.static_range(LATENT // 128):
            scale = tl.load(scales_ptr + slots * (STRIDE // 4) + group).to(dtype)
            scales = tl.where(groups == group, scale[:, None], scales)
        latents *= scales
    return latents


@triton.jit
def partners(DIM: tl.constexpr, ROPE: tl.constexpr) -> tl.tensor:
    """The column that the indexer's rope mixes into each. The hints keep its loads in whole vectors."""
    columns = tl.arange(0, DIM)
    others = tl.where(columns < ROPE, columns ^ (ROPE // 2), columns)
    return tl.max_contiguous(tl.multiple_of(others, ROPE // 2), ROPE // 2)


@triton.jit
def rotate_halves(
    x: tl.tensor, partner: tl.tensor, angles_ptr: tl.tensor, columns: tl.tensor, ROPE: tl.constexpr
) -> tl.tensor:
    cos = tl.load(angles_ptr + columns % (ROPE // 2))
    sin = tl.load(angles_ptr + ROPE // 2 + columns % (ROPE // 2))
    return tl.where(columns < ROPE, x * cos + partner * tl.where(columns < ROPE // 2, -sin, sin), x)
