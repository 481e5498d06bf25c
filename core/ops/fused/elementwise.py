"""Triton kernels for RMS norms and activations. `core.ops.eager` defines what each computes."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.api.kernels.launch import await_inputs, launches_early
from core.api.kernels.tiles import gated

_ACTIVATION_BLOCK = 1024


@triton.jit
def normed_token(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    x_stride: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Add this program's token to the residual, if there is one, and return its float32 norm."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = token * WIDTH + columns
    weight = tl.load(weight_ptr + columns, inside)
    await_inputs(BRIEF=True)
    x = tl.load(x_ptr + token * x_stride + columns, inside, other=0.0).to(tl.float32)
    if residual_ptr is not None:
        x = x * scale + tl.load(residual_ptr + offsets, inside, other=0.0).to(tl.float32)
        tl.store(residual_ptr + offsets, x, inside)
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight


@triton.jit
def _rms_norm(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_stride: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    normed = normed_token(x_ptr, residual_ptr, weight_ptr, x_stride, eps, scale, WIDTH, BLOCK)
    columns = tl.arange(0, BLOCK)
    tl.store(out_ptr + tl.program_id(0).to(tl.int64) * WIDTH + columns, normed, columns < WIDTH)


def add_rms_norm(update: Tensor, residual: Tensor | None, weight: Tensor, eps: float, scale: float) -> Tensor:
    tokens, width = update.shape
    out = update.new_empty((tokens, width))
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 4), 16)
    _rms_norm[(tokens,)](
        update,
        residual,
        weight,
        out,
        update.stride(0),
        eps,
        float(scale),
        WIDTH=width,
        BLOCK=block,
        num_warps=warps,
        launch_pdl=launches_early(),
    )
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return add_rms_norm(x, None, weight, eps, 1.0)


@triton.jit
def _qk_rms_norm(
    qkv_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    qkv_stride: tl.tensor,
    eps: tl.tensor,
    RANKS: tl.constexpr,
    Q_WIDTH: tl.constexpr,
    K_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Normalize one token's queries or keys. Without weights, only store their mean square, for an all-reduce."""
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    width = Q_WIDTH + part * (K_WIDTH - Q_WIDTH)
    inside = tl.arange(0, BLOCK) < width
    columns = part * Q_WIDTH + tl.arange(0, BLOCK)
    await_inputs(BRIEF=True)
    x = tl.load(qkv_ptr + token * qkv_stride + columns, inside, other=0.0).to(tl.float32)
    if weight_ptr is None:
        tl.store(squares_ptr + 2 * token + part, tl.sum(x * x) / width)
    else:
        square = tl.sum(x * x) / width if squares_ptr is None else tl.load(squares_ptr + 2 * token + part) / RANKS
        normed = x * tl.rsqrt(square + eps) * tl.load(weight_ptr + columns, inside)
        tl.store(qkv_ptr + token * qkv_stride + columns, normed, inside)


def qk_rms_norm(
    qkv: Tensor, weight: Tensor, q_width: int, eps: float, ranks: int, all_reduce: Callable[[Tensor], Tensor]
) -> None:
    k_width, block = len(weight) - q_width, triton.next_power_of_2(q_width)

    def launch(weight: Tensor | None, squares: Tensor | None) -> None:
        _qk_rms_norm[len(qkv), 2](
            qkv,
            weight,
            squares,
            qkv.stride(0),
            eps,
            RANKS=ranks,
            Q_WIDTH=q_width,
            K_WIDTH=k_width,
            BLOCK=block,
            num_warps=min(max(block // 512, 4), 16),
            launch_pdl=launches_early(),
        )

    if ranks == 1:
        launch(weight, None)
    else:
        launch(None, squares := qkv.new_empty((len(qkv), 2), dtype=torch.float32))
        launch(weight, all_reduce(squares))


@triton.jit
def _gated(
    gate_up_ptr: tl.tensor,
    thresholds_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs(BRIEF=True)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up_ptr + token * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up_ptr + token * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    if thresholds_ptr is not None:
        gate = tl.maximum(gate - tl.load(thresholds_ptr + token), 0.0)
    tl.store(out_ptr + token * WIDTH + columns, gated(gate, up, ACTIVATION, LIMIT), inside)


def _activate(gate_up: Tensor, thresholds: Tensor | None, activation: str, limit: float = 0.0) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty((tokens, width))
    grid = tokens, triton.cdiv(width, _ACTIVATION_BLOCK)
    _gated[grid](
        gate_up,
        thresholds,
        out,
        ACTIVATION=activation,
        LIMIT=limit,
        WIDTH=width,
        BLOCK=_ACTIVATION_BLOCK,
        launch_pdl=launches_early(),
    )
    return out


def silu_and_mul(gate_up: Tensor) -> Tensor:
    return _activate(gate_up, None, "silu")


def gelu_and_mul(gate_up: Tensor, thresholds: Tensor | None) -> Tensor:
    return _activate(gate_up, thresholds, "gelu_tanh")


def clamped_swiglu(gate_up: Tensor, activation: str, limit: float) -> Tensor:
    return _activate(gate_up, None, activation, limit)


@triton.jit
def _relu_squared(x_ptr: tl.tensor, out_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    await_inputs(BRIEF=True)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(x_ptr + offsets, columns < WIDTH).to(tl.float32)
    tl.store(out_ptr + offsets, tl.where(x < 0, 0.0, x * x), columns < WIDTH)


def relu_squared(x: Tensor) -> Tensor:
    (tokens, width), out = x.shape, torch.empty_like(x)
    grid = tokens, triton.cdiv(width, _ACTIVATION_BLOCK)
    _relu_squared[grid](x, out, WIDTH=width, BLOCK=_ACTIVATION_BLOCK, launch_pdl=launches_early())
    return out


@triton.jit
def _sigmoid_and_mul(
    gate_ptr: tl.tensor,
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    gate_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs(BRIEF=True)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_ptr + token * gate_stride + columns, inside).to(tl.float32)
    x = tl.load(x_ptr + token * WIDTH + columns, inside).to(tl.float32)
    tl.store(out_ptr + token * WIDTH + columns, tl.sigmoid(gate) * x, inside)


def sigmoid_and_mul(gate: Tensor, x: Tensor) -> Tensor:
    (tokens, width), out = x.shape, torch.empty_like(x)
    _sigmoid_and_mul[tokens, triton.cdiv(width, _ACTIVATION_BLOCK)](
        gate, x, out, gate.stride(0), WIDTH=width, BLOCK=_ACTIVATION_BLOCK, launch_pdl=launches_early()
    )
    return out


@triton.jit
def _add_gated(
    total_ptr: tl.tensor,
    update_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    weight = tl.load(weight_ptr + columns, inside, other=0.0).to(tl.float32)
    await_inputs(BRIEF=True)
    gate = tl.sigmoid(tl.sum(tl.load(x_ptr + offsets, inside, other=0.0).to(tl.float32) * weight))
    update = tl.load(update_ptr + offsets, inside).to(tl.float32)
    tl.store(total_ptr + offsets, tl.load(total_ptr + offsets, inside).to(tl.float32) + gate * update, inside)


def add_gated(total: Tensor, update: Tensor, x: Tensor, gate_weight: Tensor) -> Tensor:
    tokens, width = x.shape
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 4), 16)
    _add_gated[(tokens,)](
        total, update, x, gate_weight, WIDTH=width, BLOCK=block, num_warps=warps, launch_pdl=launches_early()
    )
    return total
