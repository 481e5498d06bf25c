"""Triton kernels for a norm or an activation that also quantizes its result. `core.ops.eager` defines each."""

import triton
import triton.language as tl
from torch import Tensor

from core.api import InputFormat, QuantizedInput
from core.api.kernels.launch import await_inputs, ceil_div, launches_early
from core.api.kernels.quantize import quantize_groups
from core.api.kernels.tiles import gated
from core.ops.fused.elementwise import normed_token

_GROUP = tl.constexpr(QuantizedInput.GROUP)
_ACTIVATION_BLOCK = 2048
_STRIDES = ["token_stride", "group_stride"]


@triton.jit
def _store_quantized(
    x: tl.tensor,
    first: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    token_stride: tl.tensor,
    group_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Quantize and store `BLOCK` features of this program's token, from feature `first` on.

    `x` is already rounded to the activations' dtype, so that fusing does not change what the GEMM reads.
    """
    token, columns = tl.program_id(0).to(tl.int64), first + tl.arange(0, BLOCK)
    x = tl.where(columns < WIDTH, x.to(tl.float32), 0.0)
    values, scales = quantize_groups(tl.reshape(x, [BLOCK // _GROUP, _GROUP]))
    tl.store(values_ptr + token * WIDTH + columns, tl.reshape(values, [BLOCK]), columns < WIDTH)
    groups = first // _GROUP + tl.arange(0, BLOCK // _GROUP)
    tl.store(scales_ptr + token * token_stride + groups * group_stride, scales, groups * _GROUP < WIDTH)


@triton.jit(do_not_specialize=_STRIDES)
def _quantized_rms_norm(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    x_stride: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    token_stride: tl.tensor,
    group_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    x = normed_token(x_ptr, residual_ptr, weight_ptr, x_stride, eps, scale, WIDTH, BLOCK).to(x_ptr.dtype.element_ty)
    _store_quantized(x, 0, values_ptr, scales_ptr, token_stride, group_stride, WIDTH, BLOCK)


def quantized_add_rms_norm(
    update: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: float, layout: InputFormat
) -> QuantizedInput:
    tokens, width = update.shape
    out = QuantizedInput.empty(update, tokens, width, layout)
    block = max(triton.next_power_of_2(width), QuantizedInput.GROUP)
    _quantized_rms_norm[(tokens,)](
        update,
        residual,
        weight,
        update.stride(0),
        eps,
        float(scale),
        out.values,
        out.scales,
        *out.scales.stride(),
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // 512, 4), 16),
        launch_pdl=launches_early(),
    )
    return out


@triton.jit(do_not_specialize=_STRIDES)
def _quantized_gated(
    gate_up_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    token_stride: tl.tensor,
    group_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs(BRIEF=True)
    first = tl.program_id(1) * BLOCK
    columns = first + tl.arange(0, BLOCK)
    gate_ptrs = gate_up_ptr + tl.program_id(0).to(tl.int64) * 2 * WIDTH + columns
    gate = tl.load(gate_ptrs, columns < WIDTH).to(tl.float32)
    up = tl.load(gate_ptrs + WIDTH, columns < WIDTH).to(tl.float32)
    x = gated(gate, up, ACTIVATION, LIMIT).to(gate_up_ptr.dtype.element_ty)
    _store_quantized(x, first, values_ptr, scales_ptr, token_stride, group_stride, WIDTH, BLOCK)


def quantized_swiglu(gate_up: Tensor, activation: str, limit: float, layout: InputFormat) -> QuantizedInput:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = QuantizedInput.empty(gate_up, tokens, width, layout)
    _quantized_gated[tokens, ceil_div(width, _ACTIVATION_BLOCK)](
        gate_up,
        out.values,
        out.scales,
        *out.scales.stride(),
        ACTIVATION=activation,
        LIMIT=limit,
        WIDTH=width,
        BLOCK=_ACTIVATION_BLOCK,
        launch_pdl=launches_early(),
    )
    return out
