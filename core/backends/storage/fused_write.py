"""The q/k norm, the rotation and the KV write in one Triton kernel."""

import triton
import triton.language as tl
from torch import Tensor

from core.api import QKTransform

_HEADS_PER_PROGRAM = 8


@triton.jit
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
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    HALF: tl.constexpr = DIM // 2
    HEADS: tl.constexpr = Q_HEADS + 2 * KV_HEADS
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    in_half = pair < HALF
    inside = in_half & (head < HEADS)
    is_query = head < Q_HEADS
    is_value = head >= Q_HEADS + KV_HEADS

    source = heads_ptr + (token * HEADS + head) * DIM + pair
    raw_first = tl.load(source, inside, other=0.0)
    raw_second = tl.load(source + HALF, inside, other=0.0)
    angles = cos_sin_ptr + tl.load(positions_ptr + token).to(tl.int64) * DIM + pair
    cos, sin = tl.load(angles, in_half), tl.load(angles + HALF, in_half)
    slot = tl.load(slots_ptr + token).to(tl.int64)

    first, second = raw_first.to(tl.float32), raw_second.to(tl.float32)
    if q_norm_ptr is not None:
        gain = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / DIM + eps)
        q_norm, k_norm = q_norm_ptr + pair, k_norm_ptr + pair
        first *= gain * tl.where(is_query, tl.load(q_norm, in_half), tl.load(k_norm, in_half))
        second *= gain * tl.where(is_query, tl.load(q_norm + HALF, in_half), tl.load(k_norm + HALF, in_half))
    new_first = tl.where(is_value, raw_first, (first * cos - second * sin).to(raw_first.dtype))
    new_second = tl.where(is_value, raw_second, (second * cos + first * sin).to(raw_first.dtype))

    tl.store(source, new_first, inside & is_query)
    tl.store(source + HALF, new_second, inside & is_query)
    key = keys_ptr + (slot * KV_HEADS + head - Q_HEADS) * DIM + pair
    tl.store(key, new_first, inside & ~is_query & ~is_value)
    tl.store(key + HALF, new_second, inside & ~is_query & ~is_value)
    value = values_ptr + (slot * KV_HEADS + head - Q_HEADS - KV_HEADS) * DIM + pair
    tl.store(value, new_first, inside & is_value)
    tl.store(value + HALF, new_second, inside & is_value)


def write_fused(
    heads: Tensor, keys: Tensor, values: Tensor, positions: Tensor, slots: Tensor, transform: QKTransform
) -> None:
    tokens, count, dim = heads.shape
    kv_heads = keys.shape[2]
    _transform_and_write[tokens, triton.cdiv(count, _HEADS_PER_PROGRAM)](
        heads,
        keys,
        values,
        positions,
        slots,
        transform.cos_sin,
        *(transform.norm_weights or (None, None)),
        transform.norm_eps,
        Q_HEADS=count - 2 * kv_heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
        BLOCK_HALF=triton.next_power_of_2(dim // 2),
        num_warps=2,
    )
