"""The fused sparse MLA cache write: both norms, RoPE and the stores in one Triton kernel."""

import triton
import triton.language as tl
from torch import Tensor

from core.api import IndexRope, SparseTransform
from core.api.kernels.launch import await_inputs, launches_early
from core_attn_nsa.kernels.common import partners, rotate_index
from core_attn_nsa.pools import Pools

_BLOCK_HEADS = 16


@triton.jit
def _store_scaled(values_ptr: tl.tensor, scales_ptr: tl.tensor, x: tl.tensor, GROUP: tl.constexpr) -> None:
    """Quantize `x` to e4m3 with a power-of-two scale per group, and store both, exactly as `Pool.write` does."""
    groups = tl.reshape(x, [x.shape[0] // GROUP, GROUP])
    least = tl.maximum(tl.max(tl.abs(groups), 1), 1e-4) * (1 / 448)
    scales = ((least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    group = tl.arange(0, x.shape[0] // GROUP)
    codes = (groups / scales[:, None]).to(tl.float8e4nv)
    tl.store(values_ptr + group[:, None] * GROUP + tl.arange(0, GROUP)[None, :], codes)
    tl.store(scales_ptr + group, scales)


@triton.jit
def _rotate_neighbours(x: tl.tensor, angles_ptr: tl.tensor) -> tl.tensor:
    """Apply MLA's interleaved RoPE, which pairs element `2 i` with `2 i + 1`."""
    PAIRS: tl.constexpr = x.shape[1] // 2
    angles_ptr += tl.arange(0, PAIRS)[None, :]
    cos, sin = tl.load(angles_ptr), tl.load(angles_ptr + PAIRS)
    even, odd = tl.split(tl.reshape(x.to(tl.float32), [x.shape[0], PAIRS, 2]))
    return tl.interleave(even * cos - odd * sin, odd * cos + even * sin)


@triton.jit(do_not_specialize_on_alignment=["positions_ptr", "slots_ptr"])
def _write(
    queries_ptr: tl.tensor,
    new_latents_ptr: tl.tensor,
    new_keys_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    latents_ptr: tl.tensor,
    latent_scales_ptr: tl.tensor,
    rotary_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    key_scales_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    key_weight_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    query_stride: tl.tensor,
    new_latent_stride: tl.tensor,
    new_key_stride: tl.tensor,
    eps: tl.tensor,
    key_eps: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    INDEX: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    LATENT_STRIDE: tl.constexpr,
    ROTARY_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """Write one token. Program 0 stores its latent, program 1 its index key, and the rest apply RoPE to its queries."""
    await_inputs(BRIEF=True)
    token, job = tl.program_id(0).to(tl.int64), tl.program_id(1)
    angles_ptr = cos_sin_ptr + tl.load(positions_ptr + token).to(tl.int64) * ROPE
    slot, rope_dims = tl.load(slots_ptr + token).to(tl.int64), tl.arange(0, ROPE)[None, :]
    if job == 0:
        source, dims = new_latents_ptr + token * new_latent_stride, tl.arange(0, LATENT)
        latent = tl.load(source + dims).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT + eps) * tl.load(norm_ptr + dims)
        if latent_scales_ptr is None:
            tl.store(latents_ptr + slot * LATENT_STRIDE + dims, latent)
        else:
            scales_ptr = latent_scales_ptr + slot * (LATENT_STRIDE // 4)
            _store_scaled(latents_ptr + slot * LATENT_STRIDE, scales_ptr, latent, 128)
        rotary = _rotate_neighbours(tl.load(source + LATENT + rope_dims), angles_ptr)
        tl.store(rotary_ptr + slot * ROTARY_STRIDE + rope_dims, rotary)
    elif job == 1:
        if INDEX > 0:
            raw_ptr, own = new_keys_ptr + token * new_key_stride, tl.arange(0, INDEX)
            other = own ^ 1 if INTERLEAVED else partners(INDEX, ROPE)
            key, partner = tl.load(raw_ptr + own).to(tl.float32), tl.load(raw_ptr + other).to(tl.float32)
            mean = tl.sum(key) / INDEX
            inv_std = tl.rsqrt(tl.sum((key - mean) * (key - mean)) / INDEX + key_eps)
            key = (key - mean) * inv_std * tl.load(key_weight_ptr + own) + tl.load(key_bias_ptr + own)
            partner = (partner - mean) * inv_std * tl.load(key_weight_ptr + other) + tl.load(key_bias_ptr + other)
            key = rotate_index(key, partner, angles_ptr, own, ROPE, INTERLEAVED)
            if key_scales_ptr is None:
                tl.store(keys_ptr + slot * INDEX + own, key)
            else:
                _store_scaled(keys_ptr + slot * INDEX, key_scales_ptr + slot, key, INDEX)
    else:
        heads = (job - 2) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        queries = queries_ptr + token * query_stride + heads * DIM + DIM - ROPE + rope_dims
        tl.store(queries, _rotate_neighbours(tl.load(queries, heads < HEADS), angles_ptr), heads < HEADS)


def write_fused(
    pools: Pools,
    queries: Tensor,
    latents: Tensor,
    index_keys: Tensor,
    positions: Tensor,
    slots: Tensor,
    transform: SparseTransform,
    index_rope: IndexRope,
) -> None:
    """The Triton version of `cache.write_eagerly`, with the same arguments."""
    tokens, heads, dim = queries.shape
    # An empty tensor has no address to pass.
    new_keys, keys, key_weight, key_bias = (
        each if index_keys.shape[1] else None
        for each in (index_keys, pools.index_keys.values, transform.key_weight, transform.key_bias)
    )
    _write[tokens, 2 + -(-heads // _BLOCK_HEADS)](
        queries,
        latents,
        new_keys,
        positions,
        slots,
        pools.latents.values,
        pools.latents.scales,
        pools.rotary.values,
        keys,
        pools.index_keys.scales,
        transform.latent.cos_sin,
        transform.latent.norm_weight,
        key_weight,
        key_bias,
        queries.stride(0),
        latents.stride(0),
        index_keys.stride(0),
        transform.latent.norm_eps,
        transform.key_eps,
        HEADS=heads,
        DIM=dim,
        INDEX=index_keys.shape[1],
        INTERLEAVED=index_rope == "interleaved",
        **pools.row_shape,
        BLOCK_HEADS=_BLOCK_HEADS,
        num_warps=2,
        launch_pdl=launches_early(),
    )
