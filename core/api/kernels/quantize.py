"""FP8 activation quantization, for backends whose library leaves that to its caller."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GROUP = 128


@triton.jit
def quantize_groups(x: tl.tensor) -> tl.tuple:
    """Quantize each row of a float32 tile to e4m3 with a scale of its own. Returns the values and the scales."""
    scales = tl.maximum(tl.max(tl.abs(x), 1), 1e-12) * (1 / 448)
    return (x * (1 / scales)[:, None]).to(tl.float8e4nv), scales


@triton.jit(do_not_specialize=["tokens"])
def _quantize(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    tokens: tl.tensor,
    STATIC: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    """Quantize one token, with the static scale or with a dynamic scale for each group. Padding becomes zeros."""
    E4M3_MAX: tl.constexpr = 448.0
    token, groups = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_GROUPS)[:, None]
    offsets = (token * GROUPS + groups) * GROUP + tl.arange(0, GROUP)[None, :]
    x = tl.load(x_ptr + offsets, (groups < GROUPS) & (token < tokens), other=0.0).to(tl.float32)
    if STATIC:
        scales = tl.load(scales_ptr)
    else:
        scales = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-10) / E4M3_MAX
        tl.store(scales_ptr + groups * tl.num_programs(0) + token, scales, groups < GROUPS)
    tl.store(values_ptr + offsets, tl.clamp(x / scales, -E4M3_MAX, E4M3_MAX, tl.PropagateNan.ALL), groups < GROUPS)


def quantize_fp8(
    x: Tensor, static_scale: Tensor | None = None, dtype: torch.dtype = torch.float8_e4m3fn, pad_to: int = 1
) -> tuple[Tensor, Tensor]:
    """Quantize a contiguous `x`, whose width is a multiple of 128, to FP8. Returns the values and their scales.

    Without `static_scale`, there is one scale for every 128 features of a token, shaped `[groups, tokens]`. Tokens
    of zeros are appended, up to a multiple of `pad_to`.
    """
    tokens, groups = len(x) + -len(x) % pad_to, x.shape[1] // _GROUP
    values = x.new_empty((tokens, x.shape[1]), dtype=dtype)
    scales = x.new_empty((groups, tokens), dtype=torch.float32) if static_scale is None else static_scale
    _quantize[(tokens,)](
        x,
        values,
        scales,
        len(x),
        STATIC=static_scale is not None,
        GROUP=_GROUP,
        GROUPS=groups,
        BLOCK_GROUPS=triton.next_power_of_2(groups),
        num_warps=8,
    )
    return values, scales
