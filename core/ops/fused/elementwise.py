import torch
import triton
import triton.language as tl
from torch import Tensor

_ACTIVATION_BLOCK = 1024


@triton.jit
def _add_rms_norm(
    update_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    weight = tl.load(weight_ptr + columns, inside)
    update = tl.load(update_ptr + offsets, inside, other=0.0).to(tl.float32)
    summed = update + tl.load(residual_ptr + offsets, inside, other=0.0).to(tl.float32)
    tl.store(residual_ptr + offsets, summed, inside)
    tl.store(out_ptr + offsets, summed * tl.rsqrt(tl.sum(summed * summed) / WIDTH + eps) * weight, inside)


def add_rms_norm(update: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, width = update.shape
    out = torch.empty_like(update)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 4), 16)
    _add_rms_norm[(tokens,)](update, residual, weight, out, eps, WIDTH=width, BLOCK=block, num_warps=warps)
    return out


@triton.jit
def _silu_and_mul(gate_up_ptr: tl.tensor, out_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up_ptr + token * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up_ptr + token * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    tl.store(out_ptr + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def silu_and_mul(gate_up: Tensor) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty((tokens, width))
    _silu_and_mul[tokens, triton.cdiv(width, _ACTIVATION_BLOCK)](gate_up, out, WIDTH=width, BLOCK=_ACTIVATION_BLOCK)
    return out
