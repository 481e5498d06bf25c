"""Fused KV cache writes: the norm, RoPE and the store in one Triton kernel for each built-in layout."""

import triton
import triton.language as tl
from torch import Tensor

from core.api import LatentTransform, QKTransform
from core.api.kernels.launch import await_inputs, launches_early

_HEADS_PER_PROGRAM = 8


@triton.jit
def _store_saturated(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Store `values`, clamping them to the e4m3 range if the destination is FP8."""
    if pointers.dtype.element_ty.is_fp8():
        values = tl.clamp(values.to(tl.float32), -448.0, 448.0, propagate_nan=tl.PropagateNan.ALL)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


# `slots_ptr` may be unaligned: the second cache group's slots directly follow the first group's in memory.
@triton.jit(do_not_specialize_on_alignment=["slots_ptr"])
def _transform_and_write(
    heads_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    eps: tl.tensor,
    key_factor: tl.tensor,
    value_factor: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Apply QK norm and RoPE to a block of one token's heads. Queries stay in place; keys and values are cached."""
    HALF: tl.constexpr = DIM // 2
    HEADS: tl.constexpr = Q_HEADS + 2 * KV_HEADS
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    in_half = pair < HALF
    inside = in_half & (head < HEADS)
    is_query = head < Q_HEADS
    is_value = head >= Q_HEADS + KV_HEADS
    # Each pair's two places in the head. Values past the rotary part are paired too, and get an angle of zero.
    rotates = pair < ROTARY // 2
    low, high = pair, pair + HALF
    if ROTARY < DIM:
        low, high = tl.where(rotates, pair, pair + ROTARY // 2), tl.where(rotates, pair + ROTARY // 2, high)

    if q_norm_ptr is not None:
        first_weights = tl.where(is_query, tl.load(q_norm_ptr + low, in_half), tl.load(k_norm_ptr + low, in_half))
        second_weights = tl.where(is_query, tl.load(q_norm_ptr + high, in_half), tl.load(k_norm_ptr + high, in_half))
    # Positions and slots are written before the first layer, so they can be read before the PDL wait.
    if slots_ptr is not None:
        slot = tl.load(slots_ptr + token).to(tl.int64)
    angles = cos_sin_ptr + tl.load(positions_ptr + token).to(tl.int64) * ROTARY + pair
    cos, sin = tl.load(angles, rotates, other=1.0), tl.load(angles + ROTARY // 2, rotates, other=0.0)
    await_inputs(BRIEF=True)

    source = heads_ptr + token * TOKEN_STRIDE + head * DIM
    raw_first = tl.load(source + low, inside, other=0.0)
    raw_second = tl.load(source + high, inside, other=0.0)
    first, second = raw_first.to(tl.float32), raw_second.to(tl.float32)
    if q_norm_ptr is not None:
        inv_rms = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / DIM + eps)
        if NORMS_VALUES:
            raw_first, raw_second = (first * inv_rms).to(raw_first.dtype), (second * inv_rms).to(raw_first.dtype)
        first *= inv_rms * first_weights
        second *= inv_rms * second_weights
    new_first = tl.where(is_value, raw_first, (first * cos - second * sin).to(raw_first.dtype))
    new_second = tl.where(is_value, raw_second, (second * cos + first * sin).to(raw_first.dtype))

    tl.store(source + low, new_first, inside & is_query)
    tl.store(source + high, new_second, inside & is_query)
    if slots_ptr is not None:
        if key_factor is not None:
            factors = tl.where(is_value, value_factor, key_factor)
            new_first = (new_first.to(tl.float32) * factors).to(raw_first.dtype)
            new_second = (new_second.to(tl.float32) * factors).to(raw_first.dtype)
        key = keys_ptr + (slot * KV_HEADS + head - Q_HEADS) * DIM
        _store_saturated(key + low, new_first, inside & ~is_query & ~is_value)
        _store_saturated(key + high, new_second, inside & ~is_query & ~is_value)
        value = values_ptr + (slot * KV_HEADS + head - Q_HEADS - KV_HEADS) * DIM
        _store_saturated(value + low, new_first, inside & is_value)
        _store_saturated(value + high, new_second, inside & is_value)


def write_fused(
    heads: Tensor, keys: Tensor, values: Tensor, positions: Tensor, slots: Tensor | None, transform: QKTransform
) -> None:
    """The Triton version of `paged.write_eagerly`, with the same arguments."""
    tokens, count, dim = heads.shape
    kv_heads = 0 if slots is None else keys.shape[2]
    scales = transform.kv_scales
    _transform_and_write[tokens, triton.cdiv(count, _HEADS_PER_PROGRAM)](
        heads,
        keys,
        values,
        positions,
        slots,
        transform.cos_sin,
        *(transform.norm_weights or (None, None)),
        transform.norm_eps,
        *((None, None) if scales.keys == scales.values == 1 else (1 / scales.keys, 1 / scales.values)),
        TOKEN_STRIDE=heads.stride(0),
        Q_HEADS=count - 2 * kv_heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        ROTARY=transform.cos_sin.shape[1],
        NORMS_VALUES=transform.norms_values,
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
        BLOCK_HALF=triton.next_power_of_2(dim // 2),
        num_warps=2,
        launch_pdl=launches_early(),
    )


# A model's strides may depend on the number of tokens, and specializing on them would compile while serving.
@triton.jit(
    do_not_specialize=["k_token_stride", "k_head_stride", "v_token_stride", "v_head_stride"],
    do_not_specialize_on_alignment=["k_ptr", "v_ptr", "slots_ptr"],
)
def _store(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_token_stride: tl.tensor,
    v_head_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Copy a block of one token's key and value heads to its slot."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (head < KV_HEADS) & (dims < DIM)
    cached = (tl.load(slots_ptr + token).to(tl.int64) * KV_HEADS + head) * DIM + dims
    await_inputs(BRIEF=True)
    k = tl.load(k_ptr + token * k_token_stride + head * k_head_stride + dims, inside)
    v = tl.load(v_ptr + token * v_token_stride + head * v_head_stride + dims, inside)
    _store_saturated(keys_ptr + cached, k, inside)
    _store_saturated(values_ptr + cached, v, inside)


def store_fused(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    """The Triton version of `paged.store_eagerly`, with the same arguments."""
    tokens, kv_heads, dim = k.shape
    block_heads = min(triton.next_power_of_2(kv_heads), _HEADS_PER_PROGRAM)
    _store[tokens, triton.cdiv(kv_heads, block_heads)](
        k,
        v,
        keys,
        values,
        slots,
        *k.stride()[:2],
        *v.stride()[:2],
        KV_HEADS=kv_heads,
        DIM=dim,
        BLOCK_HEADS=block_heads,
        BLOCK_DIM=triton.next_power_of_2(dim),
        num_warps=4,
        launch_pdl=launches_early(),
    )


@triton.jit
def _transform_and_write_latent(
    queries_ptr: tl.tensor,
    latents_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    query_stride: tl.tensor,
    latent_stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
) -> None:
    """Write one token to an MLA cache. Its last program stores the latent; the others apply RoPE to query heads."""
    token = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, BLOCK_ROPE // 2)[None, :]
    angles = cos_sin_ptr + tl.load(positions_ptr + token).to(tl.int64) * ROPE + pairs
    cos, sin = tl.load(angles, pairs < ROPE // 2), tl.load(angles + ROPE // 2, pairs < ROPE // 2)
    rotary, dims = tl.arange(0, BLOCK_ROPE)[None, :], tl.arange(0, BLOCK_LATENT)
    destination = cache_ptr + tl.load(slots_ptr + token).to(tl.int64) * (LATENT + ROPE)
    norm_weights = tl.load(norm_ptr + dims, dims < LATENT)
    await_inputs(BRIEF=True)
    if tl.program_id(1) < tl.num_programs(1) - 1:
        heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        queries = queries_ptr + token * query_stride + heads * DIM + DIM - ROPE + rotary
        inside = (heads < HEADS) & (rotary < ROPE)
        tl.store(queries, _rotate_neighbours(tl.load(queries, inside), cos, sin), inside)
    else:
        source = latents_ptr + token * latent_stride
        latent = tl.load(source + dims, dims < LATENT, other=0.0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT + eps) * norm_weights
        _store_saturated(destination + dims, latent, dims < LATENT)
        key = _rotate_neighbours(tl.load(source + LATENT + rotary, rotary < ROPE), cos, sin)
        _store_saturated(destination + LATENT + rotary, key, rotary < ROPE)


@triton.jit
def _rotate_neighbours(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    """Apply interleaved (GPT-J style) RoPE, which pairs element `2 i` with `2 i + 1`."""
    even, odd = tl.split(tl.reshape(x.to(tl.float32), [x.shape[0], x.shape[1] // 2, 2]))
    return tl.interleave(even * cos - odd * sin, odd * cos + even * sin)


def write_latent_fused(
    queries: Tensor, latents: Tensor, cache: Tensor, positions: Tensor, slots: Tensor, transform: LatentTransform
) -> None:
    """The Triton version of `latent.write_eagerly`, with the same arguments."""
    tokens, heads, dim = queries.shape
    latent_dim, rope_dim = len(transform.norm_weight), transform.cos_sin.shape[1]
    _transform_and_write_latent[tokens, triton.cdiv(heads, 2 * _HEADS_PER_PROGRAM) + 1](
        queries,
        latents,
        cache,
        positions,
        slots,
        transform.cos_sin,
        transform.norm_weight,
        queries.stride(0),
        latents.stride(0),
        transform.norm_eps,
        HEADS=heads,
        DIM=dim,
        LATENT=latent_dim,
        ROPE=rope_dim,
        BLOCK_HEADS=2 * _HEADS_PER_PROGRAM,
        BLOCK_LATENT=triton.next_power_of_2(latent_dim),
        BLOCK_ROPE=triton.next_power_of_2(rope_dim),
        num_warps=2,
        launch_pdl=launches_early(),
    )
