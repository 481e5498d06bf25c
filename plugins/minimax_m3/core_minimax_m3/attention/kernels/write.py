"""The fused cache write: QK norm, RoPE and the store in one Triton kernel."""

import triton
import triton.language as tl
from torch import Tensor

from core.api import QKTransform
from core.api.kernels.launch import await_inputs, ceil_div, launches_early

_HEADS_PER_PROGRAM = 8


@triton.jit
def _store(pool_ptr: tl.tensor, slot: tl.tensor, heads: tl.tensor, x: tl.tensor, HEADS: tl.constexpr) -> None:
    """Store those rows of `x` whose `heads` are among the pool's, saturated if the pool is FP8."""
    if pool_ptr.dtype.element_ty.is_fp8():
        x = tl.clamp(x.to(tl.float32), -448.0, 448.0, propagate_nan=tl.PropagateNan.ALL)
    offsets = (slot * HEADS + heads) * x.shape[1] + tl.arange(0, x.shape[1])[None, :]
    tl.store(pool_ptr + offsets, x.to(pool_ptr.dtype.element_ty), (heads >= 0) & (heads < HEADS))


@triton.jit(do_not_specialize_on_alignment=["positions_ptr", "slots_ptr"])
def _write(
    heads_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    eps: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    token_stride: tl.tensor,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    V_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """Transform a block of one token's heads, and write each to the queries, the keys or the values."""
    HALF: tl.constexpr = ROTARY // 2
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, DIM)[None, :]
    # RoPE mixes each value with its partner. Past the rotary part, a value is its own partner, at an angle of zero.
    partners = tl.where(dims < HALF, dims + HALF, tl.where(dims < ROTARY, dims - HALF, dims))
    angles = cos_sin_ptr + tl.load(positions_ptr + token).to(tl.int64) * ROTARY + dims % HALF
    cos, sin = tl.load(angles, dims < ROTARY, other=1.0), tl.load(angles + HALF, dims < ROTARY, other=0.0)
    await_inputs(BRIEF=True)

    source, inside = heads_ptr + token * token_stride + heads * DIM, heads < Q_HEADS + K_HEADS + V_HEADS
    raw = tl.load(source + dims, inside, other=0.0)
    x, partner = raw.to(tl.float32), tl.load(source + partners, inside, other=0.0).to(tl.float32)
    if q_norm_ptr is not None:
        inv_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        if NORMS_VALUES:
            raw = (x * inv_rms).to(raw.dtype)
        x *= inv_rms * tl.where(heads < Q_HEADS, tl.load(q_norm_ptr + dims), tl.load(k_norm_ptr + dims))
        partner *= inv_rms * tl.where(heads < Q_HEADS, tl.load(q_norm_ptr + partners), tl.load(k_norm_ptr + partners))
    rotated = (x * cos + tl.where(dims < HALF, -partner, partner) * sin).to(raw.dtype)

    _store(queries_ptr, token, heads, rotated, Q_HEADS)
    if keys_ptr is not None:
        slot = tl.load(slots_ptr + token).to(tl.int64)
        _store(keys_ptr, slot, heads - Q_HEADS, rotated.to(tl.float32) / key_scale, K_HEADS)
        if values_ptr is not None:
            _store(values_ptr, slot, heads - Q_HEADS - K_HEADS, raw.to(tl.float32) / value_scale, V_HEADS)


def write_fused(
    heads: Tensor,
    positions: Tensor,
    transform: QKTransform,
    slots: Tensor | None,
    keys: Tensor | None,
    values: Tensor | None,
) -> Tensor:
    """The Triton version of `cache.write_eagerly`. The head size must be a power of two."""
    tokens, count, dim = heads.shape
    k_heads, v_heads = (0 if pool is None else pool.shape[1] for pool in (keys, values))
    queries = heads.new_empty((tokens, count - k_heads - v_heads, dim))
    _write[tokens, ceil_div(count, _HEADS_PER_PROGRAM)](
        heads,
        queries,
        keys,
        values,
        positions,
        slots,
        transform.cos_sin,
        *(transform.norm_weights or (None, None)),
        transform.norm_eps,
        float(transform.kv_scales.keys),
        float(transform.kv_scales.values),
        heads.stride(0),
        Q_HEADS=queries.shape[1],
        K_HEADS=k_heads,
        V_HEADS=v_heads,
        DIM=dim,
        ROTARY=transform.cos_sin.shape[1],
        NORMS_VALUES=transform.norms_values,
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
        num_warps=2,
        launch_pdl=launches_early(),
    )
    return queries
